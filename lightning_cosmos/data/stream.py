"""Which sample comes when. Everything is a function of counters, so any rank can start anywhere.

Each bucket is an endless stream, in which position p holds sample `permutation(seed, p // N)[p % N]`. An optimizer step
reads one global batch from one bucket, and each bucket's steps are spread evenly. A bucket with weighted parts deals
its positions out to them in the same even way, and each part is then such a stream.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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


class Part(NamedTuple):
    """A run of a bucket's samples that are drawn equally often."""

    size: int
    share: Fraction  # of the bucket's positions


class _Dealer:
    """Deals turns out evenly. Each share takes its part of the turns that those before it have left."""

    def __init__(self, shares: Iterable[Fraction]) -> None:
        self._ratios, left = [], Fraction(1)
        for share in shares:
            self._ratios.append((share / left).as_integer_ratio() if share else (0, 1))
            left -= share

    def counts(self, turns: int) -> list[int]:
        counts = []
        for numerator, denominator in self._ratios:
            counts.append(int(turns * numerator // denominator))
            turns -= counts[-1]
        return counts

    def turn(self, number: int) -> tuple[int, int]:
        """Who gets this turn, and how many it has had before."""
        pairs = enumerate(zip(self.counts(number), self.counts(number + 1), strict=True))
        return next((who, before) for who, (before, after) in pairs if after > before)


@functools.lru_cache(maxsize=1024)  # more than there are buckets, or each step would shuffle one again
def _newest_permutations(seed: int, bucket: str, size: int) -> Callable[[int], np.ndarray]:
    return functools.lru_cache(maxsize=2)(functools.partial(_permutation, seed, bucket, size))


def _permutation(seed: int, bucket: str, size: int, epoch: int) -> np.ndarray:
    # RandomState, because numpy promises that its output never changes.
    return np.random.RandomState(derive_seed(seed, bucket, "epoch", epoch) % (1 << 32)).permutation(size)


def tabled_order(seed: int, bucket: str, epoch: int, size: int, place: int) -> int:
    return int(_newest_permutations(seed, bucket, size)(epoch)[place])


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
    batch_sizes: Mapping[str, int] = field(default_factory=dict)  # of the buckets that have their own
    parts: Mapping[str, Sequence[Part]] = field(default_factory=dict)  # of those whose samples differ in weight

    @functools.cached_property
    def _steps(self) -> _Dealer:
        return _Dealer(self.shares.values())

    @functools.cached_property
    def _positions(self) -> dict[str, _Dealer]:
        return {bucket: _Dealer(part.share for part in parts) for bucket, parts in self.parts.items()}

    def _batch_size(self, bucket: str) -> int:
        return self.batch_sizes.get(bucket, self.batch_size)

    def cursor(self, step: int) -> Cursor:
        steps = zip(self.shares, self._steps.counts(self.start.step), self._steps.counts(step), strict=True)
        read = {b: (now - then) * self._batch_size(b) * self.accumulation * self.ranks for b, then, now in steps}
        return Cursor(step, {bucket: self.start.samples.get(bucket, 0) + count for bucket, count in read.items()})

    def _draw(self, bucket: str, position: int) -> Draw:
        name, place, size, offset = bucket, position, self.sizes[bucket], 0
        if parts := self.parts.get(bucket):
            which, place = self._positions[bucket].turn(position)
            name, size, offset = f"{bucket}/{which}", parts[which].size, sum(part.size for part in parts[:which])
        number = offset + self.order(self.seed, name, place // size, size, place % size)
        return Draw(number, derive_seed(self.seed, bucket, position))

    def request(self, micro_batch: int, rank: int) -> Request:
        """A rank's batch, counted in micro-batches from `start`."""
        steps, within = divmod(micro_batch, self.accumulation)
        bucket = list(self.shares)[self._steps.turn(step := self.start.step + steps)[0]]
        size = self._batch_size(bucket)
        first = self.cursor(step).samples[bucket] + (within * self.ranks + rank) * size
        return Request(bucket, [self._draw(bucket, position) for position in range(first, first + size)])

    def _passes(self, bucket: str, read: int) -> Fraction:
        if parts := self.parts.get(bucket):
            return min(map(Fraction, self._positions[bucket].counts(read), (part.size for part in parts)))
        return Fraction(read, self.sizes[bucket])

    def passes(self, step: int) -> Fraction:
        """How often every sample in use has been read after so many steps."""
        return min(self._passes(b, read) for b, read in self.cursor(step).samples.items() if self.shares[b])

    def epoch(self, step: int) -> int:
        """The zero-based pass that this step finished in."""
        return max(0, math.ceil(self.passes(step)) - 1)

    def steps_for(self, epochs: int) -> int:
        return bisect.bisect_left(range(1 << 48), Fraction(epochs), lo=self.start.step, key=self.passes)
