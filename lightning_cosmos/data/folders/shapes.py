"""A small captioned world of moving shapes, written as real mp4 and png files."""

import itertools
import math

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.errors import RunError, explained
from lightning_cosmos.media.writing import encode_media

COLOURS = {"red": (235, 40, 40), "green": (40, 215, 60), "blue": (50, 90, 250), "yellow": (245, 225, 40)}
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SHAPES = ("disc", "square")
BACKGROUND = (20, 20, 28)

_SIZE = 64
_RADIUS = 0.2  # of the picture's side, like the next
_TRAVEL = 0.4


def draw_clip(colour: str, shape: str, direction: str, frames: int, random: np.random.RandomState) -> np.ndarray:
    """(T, H, W, 3) uint8. The shape never leaves the picture."""
    heading = np.array(DIRECTIONS[direction])
    room = 0.5 - _RADIUS - np.abs(heading) * _TRAVEL / 2
    centres = 0.5 + random.uniform(-room, room) + np.linspace(-0.5, 0.5, frames)[:, None] * _TRAVEL * heading
    axis = (np.arange(_SIZE) + 0.5) / _SIZE
    dx, dy = axis[None, None, :] - centres[:, 0, None, None], axis[None, :, None] - centres[:, 1, None, None]
    distance = np.hypot(dx, dy) if shape == "disc" else np.maximum(abs(dx), abs(dy))
    cover = np.clip((_RADIUS - distance) * _SIZE + 0.5, 0, 1)[..., None]
    return (cover * COLOURS[colour] + (1 - cover) * BACKGROUND).round().astype(np.uint8)


def write_world(folder: str, files: int, frames: int) -> None:
    """Every fifth file is an image. The world is always the same, and is written once."""
    with explained(RunError, f"Cannot write the demo data to {folder}", "Check free space and your access.", OSError):
        _write_files(folder, files, frames)


def _write_files(folder: str, files: int, frames: int) -> None:
    done = storage.join(folder, ".complete")
    if storage.exists(done):
        return
    random = np.random.RandomState(0)
    scenes = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
    for number in range(files):
        colour, shape, direction = scenes[number % len(scenes)]
        clip = draw_clip(colour, shape, direction, max(frames, 2), random)
        name = f"{number:0{math.ceil(math.log10(files + 1))}d}"
        if number % 5 == 4:
            path, data = f"images/{name}.png", encode_media(clip[[random.randint(len(clip))]], ".png", 8)
            caption = f"a {colour} {shape}"
        else:
            path, data = f"videos/{name}.mp4", encode_media(clip, ".mp4", 8)
            caption = f"a {colour} {shape} moving {direction}"
        storage.write_bytes(storage.join(folder, path), data)
        storage.write_bytes(storage.join(folder, "metas", f"{name}.txt"), f"{caption}\n".encode())
    storage.write_bytes(done, b"")
