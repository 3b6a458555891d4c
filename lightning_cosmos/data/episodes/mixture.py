"""The steps of many episodes as one numbered sequence, in memory that grows with the episodes alone."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    episode: int  # its place among all datasets' episodes
    t: int
    is_rollout: bool


class Pool(NamedTuple):
    episodes: list[int]
    frames: list[int]
    share: float
    is_rollout: bool


class Mixture(Sequence[Step]):
    """Each pool takes its share. The one that needs the most room has each step once, and the others repeat evenly."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = [pool for pool in pools if pool.episodes and pool.share > 0]
        self._ends = [list(itertools.accumulate(pool.frames, initial=0)) for pool in self._pools]
        whole = max((sum(pool.frames) / pool.share for pool in self._pools), default=0)
        self._starts = list(itertools.accumulate((round(whole * pool.share) for pool in self._pools), initial=0))
        # Neighbours are far apart: the first few are a fair sample, and a bad episode has others to give way to.
        golden = max(int(len(self) * 0.618), 1)
        self._stride = next(n for n in itertools.count(golden) if math.gcd(n, len(self)) == 1)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: Any) -> Any:
        place = range(len(self))[number] * self._stride % len(self)
        which = bisect.bisect(self._starts, place) - 1
        pool, ends, (start, end) = self._pools[which], self._ends[which], self._starts[which : which + 2]
        step = (place - start) * ends[-1] // (end - start)
        episode = bisect.bisect(ends, step) - 1
        return Step(pool.episodes[episode], step - ends[episode], pool.is_rollout)
