"""An episode's pictures at the model's size."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from lightning_cosmos.data.episodes.records import Episode, EpisodeDataset

_FRAMES_AT_ONCE = 64  # a whole episode at its stored size may be gigabytes


def stretched(picture_HWC: np.ndarray, height: int, width: int) -> np.ndarray:
    """The one resizing of training and acting."""
    if picture_HWC.shape[:2] == (height, width):
        return picture_HWC
    return np.asarray(Image.fromarray(picture_HWC).resize((width, height), Image.Resampling.BICUBIC))


def read_stretched(
    dataset: EpisodeDataset, episode: Episode, camera: str, frames: Sequence[int], size: tuple[int, int]
) -> np.ndarray:
    """uint8 (len(frames), 3, H, W)."""
    pictures = np.empty((len(frames), 3, *size), np.uint8)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        for place, picture in enumerate(dataset.pictures(episode, camera, frames[start : start + _FRAMES_AT_ONCE])):
            pictures[start + place] = stretched(picture, *size).transpose(2, 0, 1)
    return pictures
