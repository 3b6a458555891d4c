"""Spreading a model over ranks. Networks use `sharding`, so importing this does not import Lightning."""

from typing import TYPE_CHECKING

from lightning_cosmos import _on_first_use

if TYPE_CHECKING:
    from lightning_cosmos.parallel.context_strategy import ContextParallelStrategy
    from lightning_cosmos.parallel.strategy import FSDP2Strategy

__all__ = ["ContextParallelStrategy", "FSDP2Strategy"]
__getattr__ = _on_first_use(ContextParallelStrategy="parallel.context_strategy", FSDP2Strategy="parallel.strategy")
