"""uint8 pixels as numbers from -1 to 1, and back."""

import torch
from torch import Tensor


def to_signed(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def to_pixels(signed: Tensor) -> Tensor:
    return ((signed.float() + 1) * 127.5).nan_to_num().round().clamp(0, 255).to(torch.uint8)
