"""Episodes from a simulator or a script, as a LeRobot v2.1 dataset."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.records import INFO_FILE
from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.robot import TASK

_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_CHUNK = 1000


def write_episodes(folder: storage.Location, episodes: Iterable[Mapping[str, Any]], *, fps: float) -> None:
    """Write a LeRobot v2.1 dataset, with its pictures as lossless PNG.

    Args:
        folder: A path or URL that holds no dataset yet.
        episodes: Each a dict with its `task`, and an array with a row for each step under each feature's name:
            `action`, `observation.state`, uint8 (steps, H, W, 3) for a camera, and for rollouts `next.success`.
        fps: Steps a second.
    """
    arrow, parquet = optional_import("pyarrow", "robots"), optional_import("pyarrow.parquet", "robots")
    require(not storage.exists(storage.join(folder, INFO_FILE)), f"{folder} holds a dataset. Choose another folder.")
    require(0 < (fps := np.asarray(fps).item()) < np.inf, f"fps is {fps}; use a positive number.")
    tasks: dict[str, int] = {}
    listing: list[dict[str, Any]] = []
    statistics, features, total = [], dict[str, Any](), 0
    for number, episode in enumerate(episodes):
        arrays = {name: np.asarray(values) for name, values in episode.items() if name != TASK}
        lengths, task = {name: len(a) if a.ndim else 0 for name, a in arrays.items()}, episode.get(TASK, "")
        is_even = len(set(lengths.values())) == 1 and all(lengths.values())
        require(is_even, f"Episode {number} has the lengths {lengths}. Give each feature a row for each step.")
        require(isinstance(task, str), f"The task of episode {number} is {task!r:.60}. Give one text for the episode.")
        rows = np.arange(max(lengths.values()))
        arrays = {name: a.astype(np.float32) if a.dtype == np.float64 else a for name, a in arrays.items()}
        arrays |= {"timestamp": (rows / fps).astype(np.float32), "frame_index": rows, "index": total + rows}
        arrays |= {"episode_index": 0 * rows + number, "task_index": 0 * rows + tasks.setdefault(task, len(tasks))}
        own = {name: _feature(name, values) for name, values in arrays.items()}
        require(own == (features := features or own), f"Episode {number} has other features or shapes than the first.")
        columns = {name: [*map(_png, a)] if a.ndim == 4 else [*a] if a.ndim == 2 else a for name, a in arrays.items()}
        path = _DATA_PATH.format(episode_chunk=number // _CHUNK, episode_index=number)
        images = {name: {"_type": "Image"} for name in own if own[name]["dtype"] == "image"}  # for LeRobot's loader
        table = arrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": images}})})
        parquet.write_table(table, buffer := io.BytesIO())
        storage.write_bytes(storage.join(folder, path), buffer.getvalue())
        listing.append({"episode_index": number, "tasks": [task], "length": len(rows)})
        statistics.append({"episode_index": number, "stats": {name: _statistics(a) for name, a in arrays.items()}})
        total += len(rows)
    require(listing, "There are no episodes to write.")
    lists = {"episodes": listing, "episodes_stats": statistics}
    for name, lines in {**lists, "tasks": [{"task_index": n, "task": task} for task, n in tasks.items()]}.items():
        text = "".join(f"{json.dumps(line)}\n" for line in lines)
        storage.write_bytes(storage.join(folder, f"meta/{name}.jsonl"), text.encode())
    totals = {"episodes": len(listing), "frames": total, "tasks": len(tasks), "videos": 0}
    info = {f"total_{name}": n for name, n in {**totals, "chunks": -(-len(listing) // _CHUNK)}.items()}
    layout = {"chunks_size": _CHUNK, "data_path": _DATA_PATH, "video_path": None, "features": features}
    about = {"codebase_version": "v2.1", "robot_type": None, "fps": fps, "splits": {"train": f"0:{len(listing)}"}}
    storage.write_bytes(storage.join(folder, INFO_FILE), json.dumps(about | info | layout, indent=1).encode())  # last


def _feature(name: str, values: np.ndarray) -> dict[str, Any]:
    is_camera = values.dtype == np.uint8 and values.ndim == 4 and values.shape[3] == 3
    is_numbers = values.ndim <= 2 and values.dtype.kind in "biuf"
    require(
        is_camera or is_numbers, f"{name} is {values.dtype} {values.shape}; use vectors, or uint8 (steps, H, W, 3)."
    )
    names = ["height", "width", "channels"] if is_camera else None
    return {"dtype": "image" if is_camera else values.dtype.name, "shape": values.shape[1:] or (1,), "names": names}


def _png(picture: np.ndarray) -> dict[str, Any]:
    Image.fromarray(picture).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return {"bytes": buffer.getvalue(), "path": ""}


def _statistics(values: np.ndarray) -> dict[str, Any]:
    """LeRobot's own loader wants them. Those of a camera are per channel, of a few of its pictures."""
    if values.ndim == 4:
        rows = values[:: -(-len(values) // 8)].reshape(-1, 3, 1, 1) / 255
    else:
        rows = values.reshape(len(values), -1).astype(np.float64)
    return {name: getattr(rows, name)(0).tolist() for name in ("min", "max", "mean", "std")} | {"count": [len(values)]}
