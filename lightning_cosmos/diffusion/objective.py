from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from lightning_cosmos.errors import require

Net = Callable[[Tensor, Tensor], Tensor]  # (x_BCTHW, timestep_BT) -> prediction, with the conditions bound

DRAWS = 4  # standard normal numbers that each sample brings for choosing its noise level


class Objective(ABC):
    """A training loss and the sampler that goes with it. It draws no random numbers of its own.

    `given_BT` marks the frames that the model is shown clean. They add no error, but count in the mean.
    """

    @abstractmethod
    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        """One noise level a sample, from `DRAWS` standard normal numbers. An image has one frame."""

    @abstractmethod
    def losses(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        """`loss`, to optimise, and `edm_loss`, to report."""

    @abstractmethod
    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        """Turn standard normal noise into latents, keeping the given frames of `latents`."""


def check_choices(settings: object) -> None:
    """A config's parser checks `Literal` fields, but a call from Python does not."""
    for name, hint in get_type_hints(type(settings)).items():
        if get_origin(hint) is Literal:
            value, choices = getattr(settings, name), get_args(hint)
            require(value in choices, f"{type(settings).__name__}: {name} is {value}; use {', '.join(choices)}.")


def per_frame(values_BT: Tensor) -> Tensor:
    return values_BT[:, None, :, None, None]


def to_uniform(normal: Tensor) -> Tensor:
    return torch.special.ndtr(normal)


def guided(conditional: Net, unconditional: Net, guidance: float) -> Net:
    """Classifier-free guidance as Cosmos counts it: 0 is none."""

    def net(x: Tensor, timestep: Tensor) -> Tensor:
        prediction = conditional(x, timestep)
        return prediction + guidance * (prediction - unconditional(x, timestep))

    return net if guidance else conditional
