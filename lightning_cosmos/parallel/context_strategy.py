from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy

from lightning_cosmos.checkpoints.position import rng_state, set_rng_state
from lightning_cosmos.checkpoints.ranks import choose_gloo_interface
from lightning_cosmos.parallel.context import ALONE, ContextGroup

ContextSize = int | Literal["all"]


class SharesSamples(ParallelStrategy):
    """Gives each run of `context_size` ranks the same batches, and has networks split their tokens in every step."""

    context_size: ContextSize = 1
    context = ALONE
    timeout: timedelta | None = None

    def setup_environment(self) -> None:
        super().setup_environment()
        size = self.world_size if self.context_size == "all" else self.context_size
        if size != self.context.size:
            choose_gloo_interface()
            self.context = ContextGroup.of_neighbours(size, self.root_device, self.timeout)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size // self.context.size, "rank": self.global_rank // self.context.size}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super().training_step, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._together(super().predict_step, *args, **kwargs)

    def _together(self, step: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.context.size > 1:
            # A rank may have read something else, such as another random crop, and may draw other numbers in the step.
            batch, generators = self.context.first((batch, rng_state(self.root_device)), self.root_device)
            set_rng_state(generators, self.root_device)
        with self.context.splitting():
            return step(batch, *args, **kwargs)


class ContextParallelStrategy(SharesSamples, DDPStrategy):
    """DDP in which several ranks share each sample. To shard the weights too, give `FSDP2Strategy` a `context_size`.

    Args:
        context_size: The ranks that share a sample. It must divide the ranks, and the network's attention heads.
        kwargs: Those of `DDPStrategy`.

    Example::

        Trainer(devices=8, strategy=ContextParallelStrategy(2))
    """

    def __init__(self, context_size: ContextSize = "all", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.context_size, self.timeout = context_size, kwargs.get("timeout")
