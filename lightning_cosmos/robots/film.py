"""A video of what happened in some episodes, beside what the policy imagined."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_cosmos.callbacks.sample_preview import tile
from lightning_cosmos.data.episodes.frames import stretched
from lightning_cosmos.robots.policy import Policy

_BORDER = 128  # grey, where the policy's crop leaves the picture out


class Film:
    def __init__(self, policy: Policy) -> None:
        self.cameras, self.size = policy.robot.cameras, (policy.robot.height, policy.robot.width)
        self.crop = self.size if policy.module.mode else policy.module.augmentation.crop_size(*self.size)
        self._episodes: dict[int, list[np.ndarray]] = {}

    def add(self, seed: int, observations: Sequence[Mapping[str, Any]], prediction: Mapping[str, Any]) -> None:
        """The steps that followed a prediction. Each camera is a column, with its imagined picture below."""
        if not observations:  # the episode is not filmed
            return
        margins = [
            ((whole - kept) // 2, (whole - kept + 1) // 2) for whole, kept in zip(self.size, self.crop, strict=True)
        ]
        imagined = [
            np.pad(stretched(picture, *self.crop), [*margins, (0, 0)], constant_values=_BORDER)
            for picture in prediction.get("future_pictures", {}).values()
        ]
        for observation in observations:
            seen = [stretched(_picture(observation[camera]), *self.size) for camera in self.cameras]
            self._episodes.setdefault(seed, []).append(np.vstack([np.hstack(row) for row in (seen, imagined) if row]))

    def frames(self) -> np.ndarray | None:
        """uint8 (T, H, W, 3). An episode that is over keeps its last frame."""
        if not self._episodes:
            return None
        longest = max(map(len, self._episodes.values()))
        clips = np.array([frames + frames[-1:] * (longest - len(frames)) for frames in self._episodes.values()])
        return tile(torch.from_numpy(clips).permute(0, 4, 1, 2, 3)).numpy()


def _picture(value: Any) -> np.ndarray:
    return np.asarray(value).reshape(np.shape(value)[-3:])
