"""Statistics of any number of steps, in bounded memory."""

import numpy as np

from lightning_cosmos.data.episodes.records import Summary

_SAMPLE_STEPS = 1 << 14


class Tally:
    def __init__(self, width: int) -> None:
        self.steps = 0
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)
        self._mean, self._squares = np.zeros(width), np.zeros(width)
        self._sample = np.empty((_SAMPLE_STEPS, width), np.float32)
        self._random = np.random.default_rng(0)  # every rank must find the same medians

    def add(self, values: np.ndarray) -> None:
        count, total, exact = len(values), self.steps + len(values), values.astype(np.float64)
        self._min, self._max = np.minimum(self._min, exact.min(0)), np.maximum(self._max, exact.max(0))
        shift = exact.mean(0) - self._mean  # Chan's update, which stays exact far from zero
        self._squares += count * exact.var(0) + shift**2 * (self.steps * count / total)
        self._mean += shift * (count / total)
        places = np.arange(self.steps, total)  # reservoir sampling
        slots = np.where(places < _SAMPLE_STEPS, places, self._random.integers(places + 1))
        self._sample[slots[slots < _SAMPLE_STEPS]] = values[slots < _SAMPLE_STEPS]
        self.steps = total

    def summary(self) -> Summary:
        if not self.steps:
            return Summary(0, *np.zeros((5, len(self._mean))))
        median = np.median(self._sample[: self.steps].astype(np.float64), axis=0)
        return Summary(self.steps, self._min, self._max, self._mean, np.sqrt(self._squares / self.steps), median)
