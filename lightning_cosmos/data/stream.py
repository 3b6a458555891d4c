"""Which sample comes when. Everything is a function of counters, so any rank can start anywhere.

Images and videos are two endless streams. In each, position p holds sample `permutation(seed, p // N)[p % N]`. An
optimizer step reads one global batch from one of them, and the steps that read images are spread evenly.
"""

import bisect
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lightning_cosmos.contracts import derive_seed

KINDS = ("image", "video")


class Draw(NamedTuple):
    number: int  # among the files of its kind
    seed: int


class Request(NamedTuple):
    """One batch to load."""

    kind: str
    draws: list[Draw]
    is_filler: bool = False


class Cursor(NamedTuple):
    """Optimizer steps done, and the samples that they read."""

    step: int = 0
    image: int = 0
    video: int = 0


@functools.lru_cache(maxsize=8)
def _permutation(seed: int, kind: str, epoch: int, size: int) -> np.ndarray:
    # RandomState, because numpy promises that its output never changes.
    return np.random.RandomState(derive_seed(seed, kind, "epoch", epoch) % (1 << 32)).permutation(size)


@dataclass(frozen=True)
class Stream:
    seed: int
    sizes: Mapping[str, int]
    image_fraction: Fraction
    batch_size: int
    accumulation: int = 1
    world_size: int = 1
    start: Cursor = Cursor()

    def cursor(self, step: int) -> Cursor:
        global_batch = self.batch_size * self.accumulation * self.world_size
        image_steps = math.floor(step * self.image_fraction) - math.floor(self.start.step * self.image_fraction)
        video_steps = step - self.start.step - image_steps
        return Cursor(
            step, self.start.image + image_steps * global_batch, self.start.video + video_steps * global_batch
        )

    def request(self, micro_batch: int, rank: int) -> Request:
        """A rank's batch, counted in micro-batches from `start`."""
        steps, within = divmod(micro_batch, self.accumulation)
        before, after = self.cursor(self.start.step + steps), self.cursor(self.start.step + steps + 1)
        kind = "image" if after.image > before.image else "video"
        first, size = getattr(before, kind) + (within * self.world_size + rank) * self.batch_size, self.sizes[kind]
        draws = [
            Draw(int(_permutation(self.seed, kind, p // size, size)[p % size]), derive_seed(self.seed, kind, p))
            for p in range(first, first + self.batch_size)
        ]
        return Request(kind, draws)

    def passes(self, step: int) -> Fraction:
        """How often every file in use has been read after so many steps."""
        shares = {"image": self.image_fraction, "video": 1 - self.image_fraction}
        return min(Fraction(getattr(self.cursor(step), kind), self.sizes[kind]) for kind in KINDS if shares[kind])

    def epoch(self, step: int) -> int:
        """The zero-based pass that this step finished in."""
        return max(0, math.ceil(self.passes(step)) - 1)

    def steps_for(self, epochs: int) -> int:
        return bisect.bisect_left(range(1 << 48), Fraction(epochs), lo=self.start.step, key=self.passes)
