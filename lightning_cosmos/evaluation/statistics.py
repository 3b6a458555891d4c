"""Standard errors and paired confidence intervals, by leaving out one file at a time (the jackknife)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A score, and what it would be without each file. Samples of one file are alike, so they go together."""

    value: float
    without: dict[str, float]

    @property
    def stderr(self) -> float:
        """For a mean over files, the usual standard error. NaN if there are too few files to tell."""
        values = np.array(list(self.without.values()))
        if len(values) < 2 or not np.isfinite(values).all():
            return math.nan
        return math.sqrt((len(values) - 1) * values.var())

    @property
    def interval(self) -> tuple[float, float]:
        reach = self.stderr * student_t(max(len(self.without) - 1, 1))
        return self.value - reach, self.value + reach

    def minus(self, other: "Estimate") -> "Estimate":
        """Paired: how hard each file is cancels out. Both must be of the same files."""
        return Estimate(self.value - other.value, {k: v - other.without[k] for k, v in self.without.items()})


def by_file(scores: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    grouped: dict[str, list[float]] = {}
    for file, score in scores:
        grouped.setdefault(file, []).append(score)
    return dict(sorted(grouped.items()))


def mean_of(scores: Iterable[tuple[str, float]]) -> Estimate:
    """Of one or more samples, each as its file and its score."""
    grouped = by_file(scores)
    total, count = sum(map(sum, grouped.values())), sum(map(len, grouped.values()))
    without = {file: (total - sum(own)) / (count - len(own)) for file, own in grouped.items() if len(own) < count}
    return Estimate(total / count, without)


def student_t(degrees: int) -> float:
    """The two-sided critical value. With t = sqrt(degrees) tan(angle), the density is cos(angle)^(degrees - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 4097)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))
