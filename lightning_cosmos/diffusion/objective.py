from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from lightning_cosmos.errors import require
from lightning_cosmos.storage.recipes import Recorded

Net = Callable[[Tensor, Tensor], Tensor]  # (x_BCTHW, timestep_BT) -> prediction, with the conditions bound

DRAWS = 4  # standard normal numbers that each sample brings for choosing its noise level


class Objective(Recorded, ABC):
    """A training loss and the sampler that goes with it. It draws no random numbers of its own.

    `net(x_BCTHW, timestep_BT)` is the network with its conditions bound. `given_BT` marks the frames that it is shown
    clean: they add no error, but count in the mean.
    """

    def at_size(self, height: int, width: int) -> Self:
        """The objective whose `noise_levels` are for samples of this size in pixels. By default itself."""
        return self

    @abstractmethod
    def noise_levels(self, normal_BK: Tensor, frames: int) -> Tensor:
        """One noise level a sample, from four standard normal numbers. An image has one frame."""

    def errors(self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor) -> dict[str, Tensor]:
        """Errors of each sample and frame, (B, T): `loss` to optimise, and any others to report."""
        raise NotImplementedError(f"{type(self).__name__} must define errors() or losses().")

    def losses(
        self, net: Net, latents: Tensor, noise: Tensor, sigma_BT: Tensor, given_BT: Tensor, weights_BT: Tensor | int = 1
    ) -> dict[str, Tensor]:
        """The means of `errors`, each frame's multiplied by its weight."""
        return self.means(self.errors(net, latents, noise, sigma_BT, given_BT), weights_BT)

    @staticmethod
    def means(errors: Mapping[str, Tensor], weights_BT: Tensor | int) -> dict[str, Tensor]:
        return {name: ((e if name == "loss" else e.detach()) * weights_BT).mean() for name, e in errors.items()}

    @abstractmethod
    def sample(self, net: Net, noise: Tensor, latents: Tensor, given_BT: Tensor, steps: int) -> Tensor:
        """Turn standard normal noise into latents, keeping the given frames of `latents`."""


def bind(network: Callable[..., Tensor], text_BLE: Tensor, given_BT: Tensor, extra: Mapping[str, Any]) -> Net:
    conditions = {"condition_mask": given_BT, "padding_mask": None, **extra}
    return lambda x, timestep: network(x, timestep, text_BLE, **conditions).to(x.dtype)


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


def guided_in_one_batch(both: Net, guidance: float) -> Net:
    """`both` takes each sample twice: first with its text, then with the negative one."""

    def net(x: Tensor, timestep: Tensor) -> Tensor:
        prediction, unconditional = both(torch.cat([x, x]), torch.cat([timestep, timestep])).chunk(2)
        return prediction + guidance * (prediction - unconditional)

    return net
