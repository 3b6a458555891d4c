"""What every format's reader gives. `cosmos check` imports this without torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

INFO_FILE = "meta/info.json"  # makes a folder a LeRobot dataset
NO_ACTION = "the dataset has no feature named action"  # an obstacle, unless the actions come from the state
# A warning that does not hold for a dataset given as rollouts.
IMITATED = "the demonstration failed, but is imitated; remove it, or move it to a folder given in --data.rollouts"


class Episode(NamedTuple):
    number: int  # the dataset's own where it has one, else its place in the dataset
    name: str  # unique in its dataset, and unchanged when other episodes are added
    frames: int
    task: str
    version: str  # changes with its content, and is the same in a copy of the dataset
    success: bool | None = None  # None if the dataset does not tell
    is_rollout: bool = False  # by its layout, a policy's attempt and no demonstration
    is_validation: bool = False  # the dataset itself sets it aside


class Steps(NamedTuple):
    """One episode's numbers, finite and float32, in the dataset's units."""

    actions: np.ndarray  # (frames, action width)
    state: np.ndarray  # (frames, state width); the width may be 0


class Summary(NamedTuple):
    """Of each dimension, in float64."""

    steps: int
    min: np.ndarray
    max: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    median: np.ndarray  # of a bounded sample of the steps


class Columns(NamedTuple):
    """The user's choice of features, in order. None leaves it to the reader."""

    cameras: Sequence[str] | None = None
    state: Sequence[str] | None = None
    actions: Sequence[str] | None = None


class Skipped(NamedTuple):
    path: str
    reason: str  # with the remedy


class EpisodeDataset(ABC):
    """An indexed dataset. It can be pickled and forked, and holds no episode's steps or pictures for long."""

    root: str
    format: str
    fps: float | None
    cameras: dict[str, tuple[int, int]]  # in the model's order, each with its height and width
    state_widths: dict[str, int]  # the features that are joined into the state, in order
    action_widths: dict[str, int]
    dimension_names: dict[str, list[str]]  # of those features that name each of their dimensions
    episodes: list[Episode]  # the usable ones
    skipped: list[Skipped]
    warnings: list[str]
    action_summary: Summary  # of the usable episodes that are no rollouts, or of all if all are
    state_summary: Summary

    @abstractmethod
    def steps(self, episode: Episode) -> Steps:
        """Raises `UnreadableFile` if the episode has gone bad, and `UnavailableFile` if its store fails."""

    @abstractmethod
    def pictures(self, episode: Episode, camera: str, frames: Sequence[int]) -> np.ndarray:
        """uint8 RGB (len(frames), H, W, 3) at the stored size, for non-decreasing frame numbers. Raises likewise."""
