import itertools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import to_uniform
from lightning_cosmos.errors import require
from lightning_cosmos.storage.recipes import Recorded

CONDITION_DRAWS = 3


@dataclass(kw_only=True)
class Conditioning(Recorded):
    """What the model is shown besides noise in training. Subclass `given_frames` for other masks.

    Args:
        frame_probabilities: The chances that a video's first 0, 1, 2... latent frames are given.
        frame_dropout: The chance that a sample gets no given frame after all.
        text_dropout: The chance that a sample's text is dropped, which is what makes guidance possible.
    """

    frame_probabilities: list[float] = field(default_factory=lambda: [0.0, 0.5, 0.5])
    frame_dropout: float = 0.2
    text_dropout: float = 0.2

    def __post_init__(self) -> None:
        chances = self.frame_probabilities
        add_up = math.isclose(sum(chances), 1, abs_tol=1e-3) and min(chances) >= 0
        require(add_up, f"Conditioning: frame_probabilities are {chances}; use chances that add up to 1.")
        require(0 <= self.frame_dropout <= 1 and 0 <= self.text_dropout <= 1, "Conditioning: dropouts lie in [0, 1].")

    @property
    def needs_frames(self) -> bool:
        """Whether the model never sees a video without given frames."""
        return self.frame_probabilities[0] == 0 and self.frame_dropout == 0

    def given_frames(self, normal_BK: Tensor, frames: int) -> Tensor:
        """A (B, T) mask, from three standard normal numbers a sample. One frame is always left to predict."""
        u, coin = to_uniform(normal_BK[:, :2]).unbind(1)
        count_B = torch.zeros_like(u)
        for bound in itertools.accumulate(self.frame_probabilities[:-1]):
            count_B += u >= bound
        return first_frames(count_B * (coin >= self.frame_dropout), frames)

    def keeps_text(self, normal_BK: Tensor) -> Tensor:
        return to_uniform(normal_BK[:, 2]) >= self.text_dropout


def first_frames(count_B: Tensor, frames: int) -> Tensor:
    return torch.arange(frames, device=count_B.device) < count_B.clamp(max=frames - 1)[:, None]
