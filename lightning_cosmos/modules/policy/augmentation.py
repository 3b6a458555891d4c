"""Cropping, rotating and recolouring a batch on its device, with one draw for all of a sample's pictures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.errors import require
from lightning_cosmos.storage.recipes import Recorded

DRAWS = 7


@dataclass(kw_only=True)
class Augmentation(Recorded):
    """What is done to a policy's inputs in training, in this order. The defaults are those of Cosmos Policy.

    Args:
        crop_area: The share of a picture that a random crop keeps. Outside training it is the centre crop.
        rotation: The most, in degrees either way. The corners become black.
        brightness: Its factor is drawn from 1 plus or minus this, like the next two.
        contrast: See `brightness`.
        saturation: See `brightness`.
        hue: The largest shift, in turns.
        state_noise: The standard deviation of noise on the given state, whose range is -1 to 1.
    """

    crop_area: float = 0.9
    rotation: float = 5.0
    brightness: float = 0.3
    contrast: float = 0.4
    saturation: float = 0.5
    hue: float = 0.05
    state_noise: float = 0.0

    def __post_init__(self) -> None:
        require(0 < self.crop_area <= 1, f"Augmentation: crop_area is {self.crop_area}; use a share above 0, up to 1.")
        limits = {"rotation": 180, "brightness": 1, "contrast": 1, "saturation": 1, "hue": 0.5, "state_noise": 1}
        for name, most in limits.items():
            require(
                0 <= getattr(self, name) <= most, f"Augmentation: {name} is {getattr(self, name)}; use 0 to {most}."
            )

    def crop_size(self, height: int, width: int) -> tuple[int, int]:
        return max(int(height * self.crop_area**0.5), 1), max(int(width * self.crop_area**0.5), 1)

    def pictures(self, pixels_BCPHW: Tensor, draws_BK: Tensor | None) -> Tensor:
        """uint8 to uint8. `draws_BK` are uniform in [-1, 1]; without them, this is the centre crop."""
        x = pixels_BCPHW.float()
        with torch.autocast(x.device.type, enabled=False):
            if self.crop_area < 1 or (self.rotation and draws_BK is not None):
                x = self._warped(x, x.new_zeros(len(x), 3) if draws_BK is None else draws_BK[:, :3])
            if draws_BK is not None:
                x = self._recoloured(x, draws_BK[:, 3:])
        return x.round_().to(torch.uint8)

    def _warped(self, x_BCPHW: Tensor, draws_BK: Tensor) -> Tensor:
        """Crop, resize and rotation in one bilinear sampling."""
        H, W = x_BCPHW.shape[3:]
        across, down, turn = draws_BK[:, :, None, None].unbind(1)
        v, u = (torch.arange(n, device=x_BCPHW.device).float() - (n - 1) / 2 for n in (H, W))  # pixels from the centre
        cos, sin = (turn * math.radians(self.rotation)).cos(), (turn * math.radians(self.rotation)).sin()
        u, v = cos * u - sin * v[:, None], sin * u + cos * v[:, None]
        (h, w), grid = self.crop_size(H, W), []
        for place, shift, kept, size in ((u, across, w, W), (v, down, h, H)):
            in_crop = (place * kept / size).clamp(-(kept - 1) / 2, (kept - 1) / 2)
            grid.append((2 * in_crop + shift * (size - kept)) / size)
        x = F.grid_sample(x_BCPHW.flatten(1, 2), torch.stack(grid, -1), padding_mode="border", align_corners=False)
        if self.rotation:
            x = x * ((u.abs() <= W / 2) & (v.abs() <= H / 2))[:, None]
        return x.view(x_BCPHW.shape)

    def _recoloured(self, x: Tensor, draws_BK: Tensor) -> Tensor:
        brightness, contrast, saturation, hue = draws_BK[:, :, None, None, None, None].unbind(1)
        if self.brightness:
            x = (x * (1 + self.brightness * brightness)).clamp(0, 255)
        if self.contrast:
            x = torch.lerp(_grey(x).mean((3, 4), keepdim=True), x, 1 + self.contrast * contrast).clamp(0, 255)
        if self.saturation:
            x = torch.lerp(_grey(x), x, 1 + self.saturation * saturation).clamp(0, 255)
        return _hue_turned(x, self.hue * hue) if self.hue else x


def _grey(x: Tensor) -> Tensor:
    red, green, blue = x.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _hue_turned(x: Tensor, turns: Tensor) -> Tensor:
    """Through HSV, with the hue in sixths of a turn."""
    (red, green, blue), value = x.split(1, 1), x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, others) / chroma.clamp(min=1e-6) + 6 * turns
    k = (hue + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1, 1)) % 6
    return value - chroma * torch.minimum(k, 4 - k).clamp(0, 1)


def uniform_draws(seeds: Sequence[int], count: int, device: torch.device) -> Tensor:
    """(B, count) in (-1, 1), by SplitMix64: all samples at once, and the same on any device."""
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = np.array([int(seed) for seed in seeds], np.uint64)[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    draws = torch.from_numpy((((z >> np.uint64(41)) + 0.5) / 2**22 - 1).astype(np.float32))
    return draws.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else draws.to(device)
