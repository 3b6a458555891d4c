"""A picture as a few tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEAST_CONTRAST = 0.05  # so that a flat picture's noise is not blown up


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.gelu(self.first(F.gelu(x))))


class Stem(nn.Module):
    """Convolutions, then one token of keypoints (the spatial softmax of Levine et al. 2016) and a grid of features."""

    def __init__(self, inputs: int, stages: Sequence[int], blocks: int, keypoints: int, grid: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for stage, (before, channels) in enumerate(zip([inputs, *stages], stages, strict=False)):
            layers += [nn.Conv2d(before, channels, 4, stride=2, padding=1)]
            layers += [*(_Residual(channels) for _ in range(blocks if stage else 0)), nn.GELU()]
        self.layers = nn.Sequential(*layers)
        self.heatmaps = nn.Conv2d(stages[-1], keypoints, 1, bias=False) if keypoints else None
        self.from_keypoints = nn.Linear(2 * keypoints, width) if keypoints else None
        self.from_grid = nn.Linear(stages[-1], width) if grid else None
        self.grid = grid

    def forward(self, pictures_BCHW: Tensor) -> Tensor:
        """(B, tokens, width)."""
        centred = pictures_BCHW - pictures_BCHW.mean((2, 3), keepdim=True)
        standard = centred / (centred.std((1, 2, 3), keepdim=True) + _LEAST_CONTRAST)
        features = self.layers(standard.contiguous(memory_format=torch.channels_last))
        tokens = []
        if self.heatmaps is not None and self.from_keypoints is not None:
            heat = self.heatmaps(features)
            chances = heat.flatten(2).softmax(-1, dtype=torch.float32).view(heat.shape)
            axes = [(chances.sum(other), heat.shape[5 - other]) for other in (2, 3)]
            places = [(along * torch.linspace(-3, 3, size, device=heat.device)).sum(-1) for along, size in axes]
            tokens.append(self.from_keypoints(torch.cat(places, -1).to(pictures_BCHW.dtype))[:, None])
        if self.from_grid is not None:
            tokens.append(self.from_grid(F.adaptive_avg_pool2d(features, self.grid).flatten(2).mT))
        return torch.cat(tokens, 1)
