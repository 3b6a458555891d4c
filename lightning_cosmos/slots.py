"""A policy's latent frames: what each holds, and how a vector fills one."""

from typing import Literal, NamedTuple

from torch import Tensor

Part = Literal["blank", "proprio", "picture", "action", "future_proprio", "future_picture", "value"]


class Slot(NamedTuple):
    part: Part
    rows: int = 0  # of a vector; a picture has none
    width: int = 0
    camera: str = ""

    @property
    def numbers(self) -> int:
        return self.rows * self.width


def tiled(values: Tensor, frame_BCHW: Tensor) -> Tensor:
    """Each sample's values, flattened and repeated until they fill a frame of this shape."""
    values_BN, size = values.flatten(1), frame_BCHW.shape[1:].numel()
    return values_BN.repeat(1, -(-size // values_BN.shape[1]))[:, :size].view(frame_BCHW.shape)


def read_back(frame_BCHW: Tensor, slot: Slot) -> Tensor:
    """(B, rows, width): the mean of the complete copies."""
    flat_BM = frame_BCHW.flatten(1)
    copies = flat_BM.shape[1] // slot.numbers
    return flat_BM[:, : copies * slot.numbers].reshape(-1, copies, slot.rows, slot.width).mean(1)
