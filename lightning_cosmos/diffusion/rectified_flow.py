from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import Net, check_choices, per_frame, to_uniform
from lightning_cosmos.diffusion.sampling import SampledObjective
from lightning_cosmos.diffusion.solvers import Level, Solver, karras_sigmas, solve
from lightning_cosmos.errors import require

Sampler = Literal["even", "shift", "karras", "distilled", "euler"]
TIMESTEPS = 1000
_EVEN_RANGES = {"even": (1.0, 0.001), "shift": (0.999, 0.0), "euler": (1.0, 0.0)}  # before the shift
_KARRAS_RANGE = (200.0, 0.01)  # of sigma / (1 - sigma)
_DISTILLED_LEVELS = (1.0, 15 / 16, 5 / 6, 5 / 8)
_LEAST_DIVISOR = 0.15  # at lower noise, dividing by it would blow up small errors in x0
_Number = TypeVar("_Number", float, Tensor)


@dataclass(kw_only=True)
class RectifiedFlow(SampledObjective):
    """The objective of Predict2.5: x = sigma * noise + (1 - sigma) * x0, and the network predicts noise - x0.

    Args:
        shift: Above 1, noise levels move towards 1.
        time_distribution: How levels are drawn before the shift.
        conditional_frame_timestep: The timestep of given frames, out of 1000. If negative, that of the others.
        solver: The ODE solver of the `even`, `shift` and `karras` samplers.
        sampler: `even` takes even steps from 1 towards 0.001, shifted, and `shift` from 0.999 towards 0, as NVIDIA
            does; `karras` spaces them as EDM does, with one more network call; `distilled` makes at most four calls,
            for a model that was trained to; `euler` is Anima's. By default that of `sample_as`, else `even`.
        sampling_shift: The shift in sampling. By default that of `sample_as`, else `shift`.
        prediction: What the network puts out. With `data` it is x0, and the velocity is computed from that. A small
            network on raw pixels then learns far sooner, as it need not carry the noise. No released model does so.
    """

    shift: float = 5.0
    time_distribution: Literal["logit_normal", "uniform"] = "logit_normal"
    conditional_frame_timestep: float = -1.0
    solver: Solver = "unipc"
    sampler: Sampler | None = None
    sampling_shift: float | None = None
    prediction: Literal["velocity", "data"] = "velocity"

    def __post_init__(self) -> None:
        check_choices(self)
        self._check_sampling(self.sampler, get_args(Sampler))
        for name, shift in {"shift": self.shift, "sampling_shift": self.sampling_shift}.items():
            require(shift is None or shift > 0, f"RectifiedFlow: {name} is {shift}; use a positive number.")

    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        normal = normal_BK[:, 0]
        u = normal.sigmoid() if self.time_distribution == "logit_normal" else to_uniform(normal)
        return shifted(1 - (u * TIMESTEPS).floor().clamp(max=TIMESTEPS - 1) / TIMESTEPS, self.shift)

    def velocity(self, net: Net, x: Tensor, sigma_BT: Tensor, latents: Tensor, given_BT: Tensor) -> Tensor:
        """The network's prediction for `x`, with the given frames of `latents` put in."""
        if self.conditional_frame_timestep >= 0:
            sigma_BT = sigma_BT.masked_fill(given_BT, self.conditional_frame_timestep / TIMESTEPS)
        x = torch.where(per_frame(given_BT), latents, x)
        output = net(x, sigma_BT)
        return output if self.prediction == "velocity" else (x - output) / per_frame(sigma_BT).clamp(min=_LEAST_DIVISOR)

    def errors(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        x = torch.lerp(latents, noise, per_frame(sigma_BT))
        error = self.velocity(net, x, sigma_BT, latents, given_BT) - (noise - latents)
        error_BT = error.masked_fill(per_frame(given_BT), 0).square().mean((1, 3, 4))
        return {"loss": error_BT, "edm_loss": error_BT}

    def _sigmas(self, steps: int) -> list[float]:
        """The level of each network call."""
        if self.sampler == "distilled":
            return list(_DISTILLED_LEVELS[:steps])
        if self.sampler == "karras":
            return [ratio / (1 + ratio) for ratio in karras_sigmas(*_KARRAS_RANGE, steps)]
        (high, low), shift = _EVEN_RANGES[self.sampler or "even"], self.sampling_shift or self.shift
        # The first level stays just below 1, where the log signal-to-noise ratio is infinite.
        return [min(shifted(high - i / steps * (high - low), shift), 1 - 1e-6) for i in range(steps)]

    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        def denoise(x: Tensor, level: Level) -> Tensor:
            velocity = self.velocity(net, x, x.new_full(given_BT.shape, level.sigma), latents, given_BT)
            return torch.where(per_frame(given_BT), latents, x - level.sigma * velocity)

        levels = [Level(1 - sigma, sigma) for sigma in self._sigmas(steps)]
        if self.sampler == "distilled":
            estimate = torch.zeros_like(noise)
            for level in levels:  # each estimate is noised again, with the noise that it began from
                estimate = denoise(level.alpha * estimate + level.sigma * noise, level)
            return estimate
        estimate = solve(denoise, noise, levels, "euler" if self.sampler == "euler" else self.solver)
        if self.sampler not in ("shift", "karras"):
            return estimate
        # NVIDIA's given frames flow from pure noise for less than the whole way, so a trace of it stays in them.
        return torch.where(per_frame(given_BT), torch.lerp(estimate, noise, levels[0].alpha), estimate)


def shifted(s: _Number, shift: float) -> _Number:
    return shift * s / (1 + (shift - 1) * s)
