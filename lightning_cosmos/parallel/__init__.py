"""Sharding, compilation and recomputation of a model's blocks."""

from lightning_cosmos.parallel.strategy import FSDP2Strategy

__all__ = ["FSDP2Strategy"]
