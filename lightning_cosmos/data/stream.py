"""Which sample comes when. Everything is a function of counters, so any rank can start anywhere.

Each bucket is an endless stream, in which position p holds sample `permutation(seed, p // N)[p % N]`. An optimizer step
reads one global batch from one bucket, and each bucket's steps are spread evenly.
"""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lightning_cosmos.contracts import derive_seed


class Draw(NamedTuple):
    number: int  # among the samples of its bucket
    seed: int


class Request(NamedTuple):
    """One batch to load."""

    bucket: str
    draws: list[Draw]
    is_filler: bool = False


class Cursor(NamedTuple):
    """Optimizer steps done, and the samples that they read from each bucket."""

    step: int = 0
    samples: Mapping[str, int] = {}


@functools.lru_cache(maxsize=8)
def _permutation(seed: int, bucket: str, epoch: int, size: int) -> np.ndarray:
    # RandomState, because numpy promises that its output never changes.
    return np.random.RandomState(derive_seed(seed, bucket, "epoch", epoch) % (1 << 32)).permutation(size)


def tabled_order(seed: int, bucket: str, epoch: int, size: int, place: int) -> int:
    return int(_permutation(seed, bucket, epoch, size)[place])


def computed_order(seed: int, bucket: str, epoch: int, size: int, place: int) -> int:
    """A permutation that takes no memory: a Feistel network, applied until the result is in range."""
    key, bits = derive_seed(seed, bucket, "epoch", epoch), ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(place, 1 << bits)
        for turn in range(4):
            mixed = (right + key + (turn << 40)) * 0x9E3779B97F4A7C15 % (1 << 64)
            left, right = right, left ^ ((mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 % (1 << 64) >> 64 - bits)
        if (place := left << bits | right) < size:
            return place


@dataclass(frozen=True)
class Stream:
    seed: int
    sizes: Mapping[str, int]
    shares: Mapping[str, Fraction]  # of the steps
    batch_size: int
    accumulation: int = 1
    ranks: int = 1
    start: Cursor = Cursor()
    order: Callable[[int, str, int, int, int], int] = tabled_order

    def _steps(self, step: int) -> dict[str, int]:
        """Each bucket takes its part of the steps that those before it have left."""
        steps, left = {}, Fraction(1)
        for bucket, share in self.shares.items():
            steps[bucket] = math.floor(step * share / left) if share else 0
            step, left = step - steps[bucket], left - share
        return steps

    def cursor(self, step: int) -> Cursor:
        size, then = self.batch_size * self.accumulation * self.ranks, self._steps(self.start.step)
        samples = {b: self.start.samples.get(b, 0) + (n - then[b]) * size for b, n in self._steps(step).items()}
        return Cursor(step, samples)

    def request(self, micro_batch: int, rank: int) -> Request:
        """A rank's batch, counted in micro-batches from `start`."""
        steps, within = divmod(micro_batch, self.accumulation)
        before, after = (self.cursor(self.start.step + steps + ahead).samples for ahead in (0, 1))
        bucket = next(name for name in before if after[name] > before[name])
        first, size = before[bucket] + (within * self.ranks + rank) * self.batch_size, self.sizes[bucket]
        draws = [
            Draw(self.order(self.seed, bucket, p // size, size, p % size), derive_seed(self.seed, bucket, p))
            for p in range(first, first + self.batch_size)
        ]
        return Request(bucket, draws)

    def passes(self, step: int) -> Fraction:
        """How often every sample in use has been read after so many steps."""
        return min(Fraction(read, self.sizes[b]) for b, read in self.cursor(step).samples.items() if self.shares[b])

    def epoch(self, step: int) -> int:
        """The zero-based pass that this step finished in."""
        return max(0, math.ceil(self.passes(step)) - 1)

    def steps_for(self, epochs: int) -> int:
        return bisect.bisect_left(range(1 << 48), Fraction(epochs), lo=self.start.step, key=self.passes)
