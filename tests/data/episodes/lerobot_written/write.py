"""Writes the datasets beside this file with LeRobot's own writer, so that the tests need no LeRobot.

Run it from the repository's root, in an environment of its own, once with each of lerobot 0.4.4 (v3.0) and 0.3.3
(v2.1, with datasets 3.6). torchvision is not needed:

    PYTHONPATH=. python tests/data/episodes/lerobot_written/write.py
"""

import inspect
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

from tests.data.episodes.numbered import CAMERAS, actions_of, pictures_of, state_of

LENGTHS = (7, 12, 5, 9, 11, 6)
SIZES = ((64, 64), (64, 96))
TASKS = ("push the block", "öffne die Schublade")


def write(dtype):
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    root = Path(__file__).parent / f"{CODEBASE_VERSION}_{dtype}"
    shutil.rmtree(root, ignore_errors=True)
    features = {
        name: {"dtype": dtype, "shape": (*size, 3), "names": ["height", "width", "channels"]}
        for name, size in zip(CAMERAS, SIZES, strict=True)
    }
    features["observation.state"] = {"dtype": "float32", "shape": (3,), "names": None}
    features["action"] = {"dtype": "float32", "shape": (2,), "names": None}
    dataset = LeRobotDataset.create("tests/numbered", 30, features, root=root, use_videos=dtype == "video")
    if CODEBASE_VERSION == "v3.0":  # so small that the table and each camera change files at different episodes
        dataset.meta.update_chunk_settings(2, 0.0033 if dtype == "video" else 0.02, 0.0048)
    for episode, length in enumerate(LENGTHS):
        columns = {name: pictures_of(episode, length, i, SIZES[i]) for i, name in enumerate(CAMERAS)}
        columns |= {"observation.state": state_of(episode, length), "action": actions_of(episode, length)}
        for step in range(length):
            frame, task = {name: values[step] for name, values in columns.items()}, {"task": TASKS[episode % 2]}
            if "task" in inspect.signature(dataset.add_frame).parameters:
                dataset.add_frame(frame, **task)
            else:
                dataset.add_frame(frame | task)
        dataset.save_episode()
    if CODEBASE_VERSION == "v3.0":
        dataset.finalize()
    shutil.rmtree(root / "images", ignore_errors=True)


if __name__ == "__main__":
    import datasets  # noqa: F401  (it must look for torchvision before the stand-in is there)

    sys.modules |= dict.fromkeys(["torchvision", "torchvision.transforms"], MagicMock())
    write("video")
    write("image")
