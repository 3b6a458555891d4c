"""A dataset's index in the user's cache: a line of JSON for the whole, then one for each episode."""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.dataset import IndexedDataset
from lightning_cosmos.data.episodes.parts import Part
from lightning_cosmos.data.episodes.records import Columns, Episode, Skipped, Summary

FORMAT_VERSION = 3  # raise it whenever a reader would index the same files differently


def key_of(files: dict[str, str]) -> str:
    key = hashlib.sha256(str(FORMAT_VERSION).encode())
    for path in sorted(files):
        key.update(ascii((path, files[path])).encode())
    return key.hexdigest()


def _path(root: str, columns: Columns) -> Path:
    choice = json.dumps([names if names is None or isinstance(names, str) else list(names) for names in columns])
    return storage.cache_dir("episodes", root) / f"{hashlib.sha256(choice.encode()).hexdigest()[:12]}.jsonl"


def save_index(dataset: IndexedDataset, columns: Columns, key: str) -> None:
    whole = {name: value for name, value in vars(dataset).items() if name not in ("episodes", "parts")}
    with suppress(OSError), storage.open_atomic(_path(dataset.root, columns)) as file:  # it only saves time
        file.write(f"{json.dumps([key, len(dataset.episodes), whole], default=np.ndarray.tolist)}\n".encode())
        for episode in dataset.episodes:
            file.write(f"{json.dumps([episode, dataset.parts[episode.name]])}\n".encode())


def load_index(root: str, columns: Columns, key: str) -> IndexedDataset | None:
    """None if it is missing, out of date or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError), _path(root, columns).open("rb") as file:
        saved_key, count, whole = json.loads(file.readline())
        if saved_key != key:
            return None
        for name in ("action_summary", "state_summary"):
            whole[name] = Summary(whole[name][0], *np.array(whole[name][1:], np.float64))
        whole["cameras"] = {name: tuple(size) for name, size in whole["cameras"].items()}
        whole["skipped"] = [Skipped(*skipped) for skipped in whole["skipped"]]
        dataset = IndexedDataset(**whole)
        for fields, parts in map(json.loads, file):
            dataset.episodes.append(episode := Episode(*fields))
            dataset.parts[episode.name] = tuple(
                Part(sys.intern(kind), path, stamp, tuple(map(sys.intern, keys)), *rows)
                for kind, path, stamp, keys, *rows in parts
            )
        return dataset if len(dataset.episodes) == count else None
    return None
