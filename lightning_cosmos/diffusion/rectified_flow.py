from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import Net, Objective, check_choices, per_frame, to_uniform
from lightning_cosmos.diffusion.solvers import Level, Solver, solve
from lightning_cosmos.errors import require

_TIMESTEPS = 1000
_Number = TypeVar("_Number", float, Tensor)


@dataclass(kw_only=True)
class RectifiedFlow(Objective):
    """The objective of Predict2.5: x = sigma * noise + (1 - sigma) * x0, and the network predicts noise - x0.

    Args:
        shift: Above 1, noise levels move towards 1.
        time_distribution: How levels are drawn before the shift.
        conditional_frame_timestep: The timestep of given frames, out of 1000. If negative, that of the others.
        solver: The ODE solver.
    """

    shift: float = 5.0
    time_distribution: Literal["logit_normal", "uniform"] = "logit_normal"
    conditional_frame_timestep: float = -1.0
    solver: Solver = "unipc"

    def __post_init__(self) -> None:
        check_choices(self)
        require(self.shift > 0, f"RectifiedFlow: shift is {self.shift}; use a positive number.")

    def _shifted(self, s: _Number) -> _Number:
        return self.shift * s / (1 + (self.shift - 1) * s)

    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        normal = normal_BK[:, 0]
        u = normal.sigmoid() if self.time_distribution == "logit_normal" else to_uniform(normal)
        return self._shifted(1 - (u * _TIMESTEPS).floor().clamp(max=_TIMESTEPS - 1) / _TIMESTEPS)

    def velocity(self, net: Net, x: Tensor, sigma_BT: Tensor, latents: Tensor, given_BT: Tensor) -> Tensor:
        """The network's prediction for `x`, with the given frames of `latents` put in."""
        if self.conditional_frame_timestep >= 0:
            sigma_BT = sigma_BT.masked_fill(given_BT, self.conditional_frame_timestep / _TIMESTEPS)
        return net(torch.where(per_frame(given_BT), latents, x), sigma_BT)

    def errors(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        x = torch.lerp(latents, noise, per_frame(sigma_BT))
        error = self.velocity(net, x, sigma_BT, latents, given_BT) - (noise - latents)
        error_BT = error.masked_fill(per_frame(given_BT), 0).square().mean((1, 3, 4))
        return {"loss": error_BT, "edm_loss": error_BT}

    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        # The first level stays just below 1, where the log signal-to-noise ratio is infinite.
        sigmas = [min(self._shifted(1 - i / steps * (1 - 1 / _TIMESTEPS)), 1 - 1e-6) for i in range(steps)]

        def denoise(x: Tensor, level: Level) -> Tensor:
            velocity = self.velocity(net, x, x.new_full(given_BT.shape, level.sigma), latents, given_BT)
            return torch.where(per_frame(given_BT), latents, x - level.sigma * velocity)

        return solve(denoise, noise, [Level(1 - sigma, sigma) for sigma in sigmas], self.solver)
