"""Pictures and numbers that say which episode, step and camera they belong to."""

import numpy as np

CAMERAS = ("observation.images.top", "observation.images.wrist")

_GRID = 4  # of cells, one a bit: 14 for the code, then 2 for the camera
_CODE_BITS = 14


def code(episode, frame):
    """Distinct for 163 episodes of up to 100 steps."""
    return (episode * 100 + frame) % (1 << _CODE_BITS)


def state_of(episode, length, width=3):
    return np.float32(code(episode, np.arange(length))[:, None] - 1000 * np.arange(width))


def actions_of(episode, length, width=2):
    return np.float32(code(episode, np.arange(length))[:, None] + 0.5 + 1000 * np.arange(width))


def pictures_of(episode, length, camera=0, size=(32, 48)):
    """(length, H, W, 3). The cells that are on are yellowish, so that swapped channels show."""
    numbers = code(episode, np.arange(length)) + (camera << _CODE_BITS)
    bits = (numbers[:, None] >> np.arange(_GRID**2) & 1).reshape(length, _GRID, _GRID)
    rows, columns = (np.arange(side) * _GRID // side for side in size)
    return np.uint8(bits[:, rows][:, :, columns, None] * np.array([255, 200, 40]))


def _read(picture):
    rows, columns = ((2 * np.arange(_GRID) + 1) * side // (2 * _GRID) for side in picture.shape[:2])
    return int((np.asarray(picture)[rows][:, columns, 0].ravel() > 127) @ (1 << np.arange(_GRID**2)))


def number_in(picture):
    """The code in an (H, W, 3) picture of values up to 255, at any size."""
    return _read(picture) % (1 << _CODE_BITS)


def camera_in(picture):
    return _read(picture) >> _CODE_BITS
