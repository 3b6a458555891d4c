"""How a decoded frame is shown: cropped, stretched to square pixels, then turned. All can change within a clip."""

from typing import NamedTuple

import numpy as np
from av import VideoFrame
from av.sidedata.sidedata import SideDataContainer

from lightning_cosmos.media.crops import Crop
from lightning_cosmos.media.pictures import Size


class Turn(NamedTuple):
    """What makes a frame upright, in this order."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


class Geometry(NamedTuple):
    crop: Crop
    pixel_aspect: float
    turn: Turn

    def shown(self, frame: VideoFrame) -> Size:
        height = frame.height - self.crop.top - self.crop.bottom
        width = max(round((frame.width - self.crop.left - self.crop.right) * self.pixel_aspect), 1)
        return (width, height) if self.turn.transpose else (height, width)


def turn_of(frame: VideoFrame) -> Turn:
    # `frame.side_data` would tie the frame into a cycle, and its pixels would wait for the garbage collector.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if side_data is None:
        return Turn()
    # The matrix shows the stored pixel (x, y) at (ax + cy, bx + dy).
    a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
    return Turn(True, b < 0, c < 0) if abs(b) > abs(a) else Turn(False, d < 0, a < 0)
