"""Solvers of the probability-flow ODE for x = alpha * x0 + sigma * noise, in terms of a denoiser D that predicts x0.

With lambda = ln(alpha / sigma) and h a step in lambda, the exact solution (Lu et al. 2022, DPM-Solver++, eq. 8) is
x' = (sigma' / sigma) x + alpha' * integral of e^(l - lambda') D(l) dl. The solvers differ in how they model D(l).
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

Solver = Literal["euler", "ab2", "unipc"]
_RHO = 7


class Level(NamedTuple):
    alpha: float
    sigma: float

    @property
    def log_snr(self) -> float:
        return math.log(self.alpha / self.sigma)


def karras_sigmas(high: float, low: float, steps: int) -> list[float]:
    """The ends of so many steps: Karras et al. 2022, eq. 5."""
    high, low = high ** (1 / _RHO), low ** (1 / _RHO)
    return [(high + i / steps * (low - high)) ** _RHO for i in range(steps + 1)]


def solve(denoise: Callable[[Tensor, Level], Tensor], x: Tensor, levels: Sequence[Level], solver: Solver) -> Tensor:
    """Go from `levels[0]` to `levels[-1]`, then denoise once more. One call of `denoise` for each level."""
    estimate = denoise(x, levels[0])
    slope: Tensor | None = None  # dD/dlambda over the step before
    h_before = 0.0
    for level, target in zip(levels, levels[1:], strict=False):
        h = target.log_snr - level.log_snr
        weight = -math.expm1(-h)
        base = target.sigma / level.sigma * x + target.alpha * weight * estimate  # D held constant: Euler
        x = base
        if slope is not None and solver == "ab2":  # D extrapolated along a line, and integrated exactly
            x = base + target.alpha * (h - weight) * slope
        elif slope is not None and solver == "unipc":  # Zhao et al. 2023, order 2, B(h) = e^h - 1
            x = base + target.alpha * weight * h / 2 * slope
        new_estimate = denoise(x, target)
        new_slope = (new_estimate - estimate) / h
        if solver == "unipc":  # the corrector redoes the step, now that D is known at its end
            mean_slope = new_slope / 2
            if slope is not None:
                first = (h - weight) / (h * weight)
                second = (h * h - 2 * (h - weight)) / (h * h * weight)
                older = (first - second) / (1 + h_before / h)
                mean_slope = older * slope + (first - older) * new_slope
            x = base + target.alpha * weight * h * mean_slope
        estimate, slope, h_before = new_estimate, new_slope, h
    return estimate
