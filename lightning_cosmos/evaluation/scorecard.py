"""All that was measured of one model, sample by sample."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos.evaluation.distances import FEWEST_FILES, distances
from lightning_cosmos.evaluation.pixels import psnr_of_error
from lightning_cosmos.evaluation.statistics import Estimate, by_file, mean_of


class Shown(NamedTuple):
    """One row of the page. The clips are encoded files."""

    order: tuple[int, ...]
    file: str
    caption: str
    truth: bytes
    generated: bytes
    is_video: bool


@dataclass
class Scorecard:
    scores: list[tuple[str, str, float]] = field(default_factory=list)  # name, file, value
    losses: list[tuple[list[float], list[float]]] = field(default_factory=list)  # a sample's levels, and its losses
    samples: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)  # file, and size in the batch
    features: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)  # file, true, generated
    frame_errors: list[list[list[float]]] = field(
        default_factory=list
    )  # a rollout's frames: its error, and repeating's
    shown: list[Shown] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, file: str, scores: Mapping[str, float]) -> None:
        self.scores += [(name, file, value) for name, value in scores.items()]

    @classmethod
    def merged(cls, cards: Iterable["Scorecard"]) -> "Scorecard":
        """Those of all ranks as one."""
        whole = cls()
        for card in cards:
            for name, rows in vars(card).items():
                getattr(whole, name).extend(rows)
        whole.shown.sort()
        whole.samples.sort()
        whole.notes = list(dict.fromkeys(whole.notes))
        files = {file for file, _, _ in whole.features}
        if 0 < len(files) < FEWEST_FILES:
            whole.notes.append(f"There are no feature distances, which need samples of {FEWEST_FILES} or more files.")
        if len(files) < FEWEST_FILES or len(whole.features) < len(whole.shown):  # some rank lacked the model
            whole.features = []
        return whole

    def _of(self, name: str) -> list[tuple[str, float]]:
        return [(file, value) for each, file, value in self.scores if each == name]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        means = {name: mean_of(self._of(name)) for name in dict.fromkeys(name for name, _, _ in self.scores)}
        features: dict[str, tuple[Tensor, Tensor]] = {}
        for file, real, generated in self.features:
            before = features.get(file, (real[:0], generated[:0]))
            features[file] = torch.cat([before[0], real]), torch.cat([before[1], generated])
        return means | (distances(dict(sorted(features.items()))) if features else {})

    def by_file(self) -> dict[str, dict[str, float]]:
        files: dict[str, dict[str, float]] = {file: {} for file, _ in self.samples}
        for name in self.estimates:
            for file, values in by_file(self._of(name)).items():
                files[file][name] = sum(values) / len(values)
        return files

    def by_level(self) -> list[dict[str, float]]:
        """An objective may shift the levels with a clip's length, so they are means too."""
        levels, losses = np.mean(self.losses, 0).tolist() if self.losses else ([], [])
        return [{"noise_level": level, "val_loss": loss} for level, loss in zip(levels, losses, strict=True)]

    def by_rollout_length(self) -> list[dict[str, float]]:
        """At frames 1, 2, 4 and so on, and the last. From the mean squared error of the rollouts that get there."""
        longest, rows = max(map(len, self.frame_errors), default=0), []
        for frame in sorted({min(1 << power, longest) for power in range(longest.bit_length() + 1)} - {0}):
            errors = sorted(each[frame - 1] for each in self.frame_errors if len(each) >= frame)
            own, repeating = map(psnr_of_error, np.mean(errors, 0))
            rows.append({"frame": frame, "rollouts": len(errors), "psnr": own, "repeat_psnr": repeating})
        return rows
