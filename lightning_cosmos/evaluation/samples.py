"""The single samples of a validation batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.evaluation.keys import SAMPLE_LOSSES
from lightning_cosmos.robot import ACTIONS


def files_of(batch: Any, size: int, place: str) -> list[str]:
    """Each sample's file or episode. `place` tells this batch from all others, for a loader that names none."""
    if not isinstance(batch, Mapping) or contracts.SAMPLE_PATH not in batch:
        return [f"sample {place}.{row}" for row in range(size)]
    names = map(str, batch[contracts.SAMPLE_PATH])
    return [name.rpartition("#")[0] or name if ACTIONS in batch else name for name in names]


def sample_losses(outputs: Any, key: str = SAMPLE_LOSSES) -> Tensor | None:
    """(B, levels), if the step returned them."""
    losses = outputs.get(key) if isinstance(outputs, Mapping) else None
    return losses.detach().reshape(len(losses), -1) if isinstance(losses, Tensor) and losses.ndim else None


def row_of(batch: contracts.Batch, row: int) -> dict[str, Any]:
    """A batch of that one sample, which does not keep the others in memory."""
    size = contracts.batch_size(batch)

    def cut(value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[:1] == (size,):
            return value[row : row + 1].clone()
        return value[row : row + 1] if isinstance(value, list | tuple) and len(value) == size else value

    return {key: cut(value) for key, value in batch.items()}
