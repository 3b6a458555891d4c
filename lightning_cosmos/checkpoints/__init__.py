"""Checkpoints that can be trusted: verified on writing and on reading, local or remote, whole or sharded."""

from lightning_cosmos.checkpoints.find import find_checkpoint
from lightning_cosmos.checkpoints.io import VerifiedCheckpointIO, load_checkpoint

__all__ = ["VerifiedCheckpointIO", "find_checkpoint", "load_checkpoint"]
