import itertools
import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import Net, check_choices, per_frame, to_uniform
from lightning_cosmos.diffusion.sampling import SampledObjective
from lightning_cosmos.diffusion.solvers import Level, Solver, karras_sigmas, solve
from lightning_cosmos.errors import require

Sampler = Literal["edm", "diffusers"]


@dataclass(kw_only=True)
class EDM(SampledObjective):
    """The objective of Predict2: Karras et al. 2022, "Elucidating the Design Space of Diffusion-Based Models".

    Args:
        scaling: The preconditioning: the paper's (its table 1), or that of rectified flow, which needs sigma_data 1.
        sigma_data: Latents are multiplied by it.
        p_mean: Mean of ln(sigma) in training.
        p_std: Its standard deviation.
        adjust_video_noise: Multiply a video's sigma by the square root of its number of latent frames.
        high_sigma_strategy: How some videos get a high sigma instead: from [80, 2000], or log-uniform [200, 100000].
        high_sigma_ratio: The share of videos that do.
        sigma_conditional: The noise level that the network is told given frames have.
        loss_scale: `loss` is `edm_loss` times this.
        sigma_min: Where sampling ends.
        sigma_max: Where sampling starts.
        solver: The ODE solver; `ab2` is two-step Adams-Bashforth.
        sampler: By default `edm`, NVIDIA's. `diffusers` gives what its Predict2 pipelines give for as many steps: Euler
            steps, one fewer, and no final denoising.
    """

    scaling: Literal["edm", "rectified_flow"] = "edm"
    sigma_data: float = 0.5
    p_mean: float = 0.0
    p_std: float = 1.0
    adjust_video_noise: bool = True
    high_sigma_strategy: Literal["uniform", "log_uniform", "none"] = "uniform"
    high_sigma_ratio: float = 0.05
    sigma_conditional: float = 1e-4
    loss_scale: float = 10.0
    sigma_min: float = 0.0002
    sigma_max: float = 80.0
    solver: Solver = "ab2"
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        self._check_sampling(self.sampler, get_args(Sampler))
        require(self.scaling == "edm" or self.sigma_data == 1, "EDM: rectified_flow scaling needs sigma_data: 1.")
        require(0 < self.sigma_min < self.sigma_max, "EDM: choose 0 < sigma_min < sigma_max.")
        has_level = self.sigma_conditional > 0 or (
            self.sigma_conditional == 0 and self.scaling != "edm"
        )  # takes its log
        require(self.sigma_data > 0 and has_level, "EDM: sigma_data and sigma_conditional must be > 0.")

    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        sigma = (self.p_mean + self.p_std * normal_BK[:, 0]).exp()
        if self.adjust_video_noise:
            sigma = sigma * math.sqrt(frames)
        if frames == 1 or self.high_sigma_strategy == "none":
            return sigma
        coin, u = to_uniform(normal_BK[:, 1:3]).unbind(1)
        high = 80 + (2000 - 80) * u if self.high_sigma_strategy == "uniform" else 200 * (100_000 / 200) ** u
        return torch.where(coin < self.high_sigma_ratio, high, sigma)

    def _preconditioning(self, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """c_skip, c_out, c_in and c_noise. The loss weight is 1 / c_out^2 under both scalings."""
        if self.scaling == "rectified_flow":
            t, rest = sigma / (1 + sigma), 1 / (1 + sigma)
            return rest, -t, rest, t
        d = self.sigma_data
        c_in = (sigma**2 + d**2).rsqrt()
        return (d * c_in) ** 2, sigma * d * c_in, c_in, sigma.log() / 4

    def denoise(self, net: Net, x: Tensor, sigma_BT: Tensor, latents: Tensor, given_BT: Tensor) -> Tensor:
        """D(x; sigma), eq. 7, with the truth in the given frames."""
        c_skip, c_out, c_in, c_noise = self._preconditioning(sigma_BT.masked_fill(given_BT, self.sigma_conditional))
        given = per_frame(given_BT)
        prediction = net(torch.where(given, latents, per_frame(c_in) * x), c_noise)
        return torch.where(given, latents * self.sigma_data, per_frame(c_skip) * x + per_frame(c_out) * prediction)

    def errors(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        x0 = latents * self.sigma_data
        denoised = self.denoise(net, x0 + per_frame(sigma_BT) * noise, sigma_BT, latents, given_BT)
        return self._measures(denoised - x0, sigma_BT)

    def _measures(self, error_BCTHW: Tensor, sigma_BT: Tensor) -> dict[str, Tensor]:
        error_BT = error_BCTHW.square().mean((1, 3, 4))
        weighted_BT = error_BT / self._preconditioning(sigma_BT)[1].square()
        return {"loss": weighted_BT * self.loss_scale, "edm_loss": weighted_BT, "mse_loss": error_BT}

    def sampling_levels(self, steps: int) -> list[float]:
        """The sigma of each network call, eq. 5."""
        return karras_sigmas(self.sigma_max, self.sigma_min, steps)

    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        def denoise(x: Tensor, level: Level) -> Tensor:
            return self.denoise(net, x, x.new_full(given_BT.shape, level.sigma), latents, given_BT)

        x = noise * self.sigma_max
        if self.sampler == "diffusers":
            require(steps > 1, "The `diffusers` sampler needs 2 or more steps.")
            for sigma, lower in itertools.pairwise(karras_sigmas(self.sigma_max, self.sigma_min, steps - 1)):
                x = torch.lerp(denoise(x, Level(1.0, sigma)), x, lower / sigma)
            return x / self.sigma_data
        levels = [Level(1.0, sigma) for sigma in self.sampling_levels(steps)]
        return solve(denoise, x, levels, self.solver) / self.sigma_data
