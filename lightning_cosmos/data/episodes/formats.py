"""Telling a robot dataset's format, and opening it. `cosmos check` imports this without torch or the extras."""

import os
import re
from contextlib import suppress
from itertools import chain, islice

from lightning_cosmos import storage
from lightning_cosmos.data.episodes import bridge
from lightning_cosmos.data.episodes.indexing import Reader, build_index
from lightning_cosmos.data.episodes.records import INFO_FILE, NO_ACTION, Columns, EpisodeDataset
from lightning_cosmos.data.episodes.saved_index import key_of, load_index, save_index
from lightning_cosmos.data.folders.listing import list_files
from lightning_cosmos.data.folders.names import MEDIA_EXTENSIONS
from lightning_cosmos.errors import InputError, listed, require
from lightning_cosmos.storage.reading import UnavailableFile, read_whole

_HDF5 = (".hdf5", ".h5")
_GLANCED_FILES, _GLANCED_FOLDERS = 1000, 32
_EPISODE_FILE = re.compile(r"(^|[/_-])(demo|episode)[^/]*\.(hdf5|h5)$")


def holds_episodes(root: str) -> bool:
    """Whether a folder looks like robot data, at a glance. If it cannot be read, its next reader will say why."""
    with suppress(Exception):  # stores raise any type
        if storage.exists(info := storage.join(root, INFO_FILE)):
            return storage.exists(storage.join(root, "data")) or b"codebase_version" in read_whole(info, 1 << 24)
        if bridge.is_laid_out_in(root):
            return True
        names = [name.lower() for name in _first_names(root) if not name.startswith(".")]
        if any(name.endswith(_HDF5) for name in names):  # beside clips, such a file may hold anything
            has_media = any(name.rpartition(".")[2] in MEDIA_EXTENSIONS for name in names)
            return not has_media or any(map(_EPISODE_FILE.search, names))
    return False


def _first_names(root: str) -> list[str]:
    fs, folder = storage.filesystem(root)
    if storage.is_s3(root):  # one request, however many files there are
        bucket, _, prefix = f"{folder}/".partition("/")
        page = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=_GLANCED_FILES)
        return [entry["Key"].removeprefix(prefix) for entry in page.get("Contents", [])]
    walk = os.walk(folder, followlinks=True) if storage.is_local(root) else fs.walk(folder)
    names: list[list[str]] = []
    for _, folders, files in islice(walk, _GLANCED_FOLDERS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names.append(files[:_GLANCED_FILES])
    return list(chain(*names))


def open_dataset(
    root: str,
    columns: Columns = Columns(),  # noqa: B008
    *,
    for_report: bool = False,
    needs_actions: bool = True,
) -> EpisodeDataset:
    """Index a dataset, or load its index. One that cannot be trained on raises, unless it is only for a report."""
    root = storage.normalize(root)
    require(not root.lower().endswith(_HDF5), f"{root} is one file; give the folder that holds it")
    files, unlisted = list_files(root)
    require(not unlisted, "; ".join(f"{root}/{path}: {reason}" for path, reason in unlisted[:3]))
    files = {path: stamp for path, stamp in files.items() if stamp != "unavailable"}  # broken links are missing files
    key = key_of(files)
    if (dataset := load_index(root, columns, key)) is None:
        try:
            dataset = build_index(_reader(root, files, columns))
        except UnavailableFile as error:
            raise UnavailableFile(f"cannot index {root}: {error}") from error
        save_index(dataset, columns, key)
    dataset.obstacles = [each for each in dataset.obstacles if needs_actions or not each.startswith(NO_ACTION)]
    if for_report:
        dataset.warnings[:0] = dataset.obstacles
        return dataset
    require(not dataset.obstacles, f"{root}: {'. Also, '.join(dataset.obstacles)}")
    first = "".join(f" {path}: {reason}." for path, reason in dataset.skipped[:1])
    require(dataset.episodes, f"{root} has no usable episode.{first} For all reasons, run: cosmos check {root}")
    return dataset


def _reader(root: str, files: dict[str, str], columns: Columns) -> Reader:
    if INFO_FILE in files:
        from lightning_cosmos.data.episodes.lerobot import LeRobotReader

        return LeRobotReader(root, files, columns)
    if paths := [path for path in files if bridge.ANNOTATION.fullmatch(path)]:
        return bridge.BridgeReader(root, files, paths, columns)
    if paths := [path for path in files if path.lower().endswith(_HDF5)]:
        from lightning_cosmos.data.episodes.hdf5_layouts import Hdf5Reader

        return Hdf5Reader(root, files, paths, columns)
    inner = sorted(path.removesuffix(f"/{INFO_FILE}") for path in files if path.endswith(f"/{INFO_FILE}"))
    require(not inner, f"{root} is no dataset, but holds some ({listed(inner)}); give a dataset's own folder")
    raise InputError(
        f"{root} holds no robot episodes: no {INFO_FILE} as in LeRobot, no annotation/train as in Bridge, and no "
        ".hdf5 files; check the path"
    )
