import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_cosmos.diffusion.edm import EDM
from lightning_cosmos.diffusion.objective import to_uniform
from lightning_cosmos.errors import require


@dataclass(kw_only=True)
class PolicyEDM(EDM):
    """The objective of Cosmos Policy: `EDM` with more high noise levels, and a sampler of few network calls.

    Args:
        scaling: As in `EDM`, like the other arguments.
        high_sigma_strategy: `uniform` draws some levels from `high_sigma_range`, before `adjust_video_noise` applies.
        high_sigma_ratio: The share of samples that get such a level.
        high_sigma_range: Their bounds.
        sigma_min: The level of the last network call. A sampler of n steps makes n calls.
    """

    scaling: Literal["edm", "rectified_flow"] = "rectified_flow"
    sigma_data: float = 1.0
    p_mean: float = math.log(4)
    p_std: float = 1.2
    high_sigma_strategy: Literal["uniform", "none"] = "uniform"
    high_sigma_ratio: float = 0.3
    high_sigma_range: tuple[float, float] = (1.0, 85.0)
    sigma_conditional: float = 0.0
    sigma_min: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.high_sigma_range
        require(0 < low <= high, f"PolicyEDM: high_sigma_range is {self.high_sigma_range}; use 0 < low <= high.")

    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        sigma = (self.p_mean + self.p_std * normal_BK[:, 0]).exp()
        if self.high_sigma_strategy == "uniform":
            (coin, u), (low, high) = to_uniform(normal_BK[:, 1:3]).unbind(1), self.high_sigma_range
            sigma = torch.where(coin < self.high_sigma_ratio, low + (high - low) * u, sigma)
        return sigma * math.sqrt(frames) if self.adjust_video_noise else sigma

    def _measures(self, error_BCTHW: Tensor, sigma_BT: Tensor) -> dict[str, Tensor]:
        return {**super()._measures(error_BCTHW, sigma_BT), "l1_loss": error_BCTHW.detach().abs().mean((1, 3, 4))}

    def sampling_levels(self, steps: int) -> list[float]:
        return super().sampling_levels(steps - 1) if steps > 1 else [self.sigma_max]
