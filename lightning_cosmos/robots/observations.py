"""Checking observations, and making them the batch that training would have made."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightning_cosmos import contracts
from lightning_cosmos.data.episodes.frames import stretched
from lightning_cosmos.errors import InputError, explained, listed, require
from lightning_cosmos.robot import PROPRIO, TASK, Robot

Observation = Mapping[str, Any]

_MAX_TASK_CHARACTERS = 10_000


def as_batch(observations: Sequence[Observation], robot: Robot, jpeg_quality: int | None) -> dict[str, Any]:
    require(len(observations), "There are no observations. Give one or more.")
    pictures, states = [], []
    for observation in observations:
        require(isinstance(observation, Mapping), f"An observation is a dict, not {type(observation).__name__}.")
        views = [_pictures(observation, camera, robot, jpeg_quality) for camera in robot.cameras]
        pictures.append(np.stack([picture for moment in zip(*views, strict=True) for picture in moment]))
        parts = [_state(observation, name, robot) for name in robot.state]
        states.append(np.concatenate([np.empty((1 + robot.past_states, 0), np.float32), *parts], axis=1))
    return {
        contracts.VIDEO: torch.from_numpy(np.stack(pictures)).permute(0, 4, 1, 2, 3),
        PROPRIO: torch.from_numpy(np.stack(states)),
        contracts.CAPTION: [_task(observation, robot) for observation in observations],
    }


def lacks_history(observation: Observation, robot: Robot) -> bool:
    pictures = [robot.past_frames and np.ndim(observation[name]) == 3 for name in robot.cameras]
    return any(pictures + [robot.past_states and np.size(observation[name]) == n for name, n in robot.state.items()])


def _field(observation: Observation, name: str, expected: str) -> np.ndarray:
    if name not in observation:
        raise InputError(f"The observation lacks {name}, {expected}. It has {listed([*map(str, observation)], 12)}.")
    value = observation[name]
    with explained(InputError, f"{name} is no array", f"Give {expected}."):
        return np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)


def _pictures(observation: Observation, camera: str, robot: Robot, jpeg_quality: int | None) -> list[np.ndarray]:
    count = 1 + robot.past_frames
    expected = "a uint8 picture (H, W, 3)" + f", or the last {count} as ({count}, H, W, 3)" * (count > 1)
    array = _field(observation, camera, expected)
    fits = array.dtype == np.uint8 and array.size and array.shape[-1:] == (3,) and array.shape[:-3] in ((), (count,))
    require(fits and array.ndim >= 3, f"{camera} is {array.dtype} {array.shape}; give {expected}.")
    pictures = [_as_jpeg(each, jpeg_quality) if jpeg_quality else each for each in array.reshape(-1, *array.shape[-3:])]
    return [stretched(picture, robot.height, robot.width) for picture in pictures] * (count // len(pictures))


def _as_jpeg(picture: np.ndarray, quality: int) -> np.ndarray:
    Image.fromarray(picture).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def _state(observation: Observation, name: str, robot: Robot) -> np.ndarray:
    count, width = 1 + robot.past_states, robot.state[name]
    expected = f"{width} finite numbers" + f", or the last {count} states as ({count}, {width})" * (count > 1)
    array = _field(observation, name, expected)
    shapes = [(width,), (count, width), *[(), (count,)] * (width == 1)]
    require(
        array.dtype.kind in "biuf" and array.shape in shapes, f"{name} is {array.dtype} {array.shape}; give {expected}."
    )
    with np.errstate(over="ignore"):
        rows = array.astype(np.float32).reshape(-1, width)
    require(np.isfinite(rows).all(), f"{name} holds NaN or infinity; give {expected}.")
    return np.broadcast_to(rows, (count, width))


def _task(observation: Observation, robot: Robot) -> str:
    task = observation.get(TASK, robot.tasks[0] if len(robot.tasks) == 1 else None)
    example = f", such as {robot.tasks[0]!r}" if robot.tasks else ""
    require(task is not None, f"The observation lacks {TASK}, the instruction{example}.")
    require(isinstance(task, str), f"{TASK} is {type(task).__name__}; give the instruction as text{example}.")
    require(len(task) <= _MAX_TASK_CHARACTERS, f"{TASK} is longer than the limit of {_MAX_TASK_CHARACTERS} characters.")
    return str(task)
