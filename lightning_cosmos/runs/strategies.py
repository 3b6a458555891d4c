"""`--context_parallel` joins whichever strategy the configs chose, so that overlays combine in any order."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from lightning_cosmos.errors import require
from lightning_cosmos.parallel.context_strategy import ContextParallelStrategy, ContextSize, SharesSamples

_NAMED: dict[str, dict[str, Any]] = {
    "auto": {"gradient_as_bucket_view": True},
    "ddp": {},
    "ddp_find_unused_parameters_false": {},
    "ddp_find_unused_parameters_true": {"find_unused_parameters": True},
}


def sharing_samples(strategy: Any, config: Any, size: ContextSize) -> Any:
    """`strategy`, which was made from `config`, or one like it in which `size` ranks share each sample."""
    if isinstance(strategy, SharesSamples):
        strategy.context_size = size
        return strategy
    if size == 1:
        return strategy
    if type(strategy) is DDPStrategy:
        given = {name: value for name, value in config.get("init_args", {}).items() if value is not None}
        require(
            not any("." in name for name in given),
            "--context_parallel cannot copy this DDPStrategy's plugins. Give them to the strategy "
            "lightning_cosmos.parallel.ContextParallelStrategy in its place.",
        )
        return ContextParallelStrategy(size, **given, **config.get("dict_kwargs", {}))
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    require(name in _NAMED, f"--context_parallel does not work with {name}. Use --config ddp or --config fsdp.")
    return ContextParallelStrategy(size, **_NAMED[name])
