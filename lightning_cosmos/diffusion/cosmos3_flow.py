import copy
import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import Net, per_frame, to_uniform
from lightning_cosmos.diffusion.rectified_flow import TIMESTEPS, RectifiedFlow, Sampler, shifted
from lightning_cosmos.errors import require

_WAVER = 1.29  # the scale of Esser et al. 2024's mode sampling, eq. 20
_SHIFT_UP_TO = ((256, 3.0), (640, 5.0), (math.inf, 10.0))  # by the short side in pixels
_FOR_IMAGES = {"guidance": 3.0, "sampling_steps": 50, "sampling_shift": 3.0}
_FOR_VIDEO = {"guidance": 5.0, "sampling_steps": 35, "sampling_shift": 10.0}


@dataclass(kw_only=True)
class Cosmos3Flow(RectifiedFlow):
    """Rectified flow as Cosmos 3 is trained and sampled.

    Args:
        shift: Above 1, noise levels move towards 1. By default 3 to a short side of 256 pixels, 5 to 640, else 10.
        time_distribution: How a video's levels are drawn before the shift. An image's are always `logit_normal`.
        loss_scale: Multiplies the loss, and so changes how much is clipped. `edm_loss` is without it.
        sampler: As in `RectifiedFlow`.
        sampling_shift: By default 10 for video and 3 for images.
        guidance: 0 is none. By default 5 for video and 3 for images. NVIDIA and diffusers count 1 more.
        sampling_steps: By default 35 for video and 50 for images.
        negative_prompt: What guidance steers away from. With null it is the caption of text dropout.
    """

    shift: float | None = None  # type: ignore[assignment]
    time_distribution: Literal["waver", "logit_normal", "uniform"] = "waver"  # type: ignore[assignment]
    loss_scale: float = 1.0
    sampler: Sampler | None = "shift"
    negative_prompt: str | None = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.loss_scale > 0, f"Cosmos3Flow: loss_scale is {self.loss_scale}; use a positive number.")

    def at_size(self, height: int, width: int) -> Self:
        sized = copy.copy(self)
        sized.shift = self.shift or next(shift for side, shift in _SHIFT_UP_TO if min(height, width) <= side)
        return sized

    def usual(self, setting: str, frames: int | None) -> float | None:
        return (_FOR_IMAGES if frames == 1 else _FOR_VIDEO).get(setting)

    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        require(self.shift, "Cosmos3Flow's shift depends on the size. Call at_size(height, width) first, or set it.")
        normal, u = normal_BK[:, 0], to_uniform(normal_BK[:, 0])
        if frames == 1 or self.time_distribution == "logit_normal":
            u = normal.sigmoid()
        elif self.time_distribution == "waver":
            u = 1 - u - _WAVER * (torch.cos(math.pi / 2 * u).square() - 1 + u)
        return shifted(u.clamp(0, 1), self.shift or 1.0)

    def errors(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        errors = super().errors(net, latents, noise, sigma_BT, given_BT)
        return errors | {"loss": self.loss_scale * errors["loss"]}

    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        def at_whole_timesteps(x: Tensor, sigma_BT: Tensor) -> Tensor:  # as its makers' scheduler gives them
            return net(x, (sigma_BT * TIMESTEPS).floor() / TIMESTEPS)

        settled = copy.copy(self)
        settled.sampling_shift = self.sampling_shift or self.usual("sampling_shift", latents.shape[2])
        estimate = super(Cosmos3Flow, settled).sample(at_whole_timesteps, noise, latents, given_BT, steps)
        return torch.where(per_frame(given_BT), latents, estimate)
