"""The meta folder of a LeRobot dataset: its features, tasks and episodes, and the paths of their files."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning_cosmos.data.episodes.parquet import open_table
from lightning_cosmos.data.episodes.parts import opened, require_listed
from lightning_cosmos.data.episodes.records import INFO_FILE
from lightning_cosmos.data.episodes.videos import Span
from lightning_cosmos.errors import InputError, explained, require
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile, decode_text

_TEMPLATES = {
    ("v2", "data_path"): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    ("v2", "video_path"): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ("v3", "data_path"): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    ("v3", "video_path"): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_FIELD = re.compile(r"\{(\w+)(?::(0\d)?d?)?\}")  # str.format would also look up attributes
_VIDEO_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")
_RESTORE = "correct it, or copy it again"


class Entry(NamedTuple):
    """What the metadata says of one episode."""

    number: int
    length: int | None
    tasks: tuple[str, ...]  # at least one, which may be blank
    data: str
    videos: dict[str, tuple[str, Span]]


class Feature(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    is_depth: bool
    names: list[str]


class Meta:
    def __init__(self, root: str, files: dict[str, str], warn: Callable[[str], None]) -> None:
        self._root, self._files, self._warn = root, files, warn
        with self._reading(INFO_FILE):
            self.info = info = json.loads(self._text(INFO_FILE))
            self.version = str(info["codebase_version"])
            remedy = "convert it to v2.0, v2.1 or v3.0 with LeRobot's scripts"
            require(self.version in ("v2.0", "v2.1", "v3.0"), f"{root} is in LeRobot's format {self.version}; {remedy}")
            self.shares_files = self.version == "v3.0"
            self.fps = float(info["fps"])
            self._chunk_size = _whole(info.get("chunks_size") or 1000)
            require(0 < self.fps < math.inf, f"{root}/meta/info.json: fps must be above 0, not {self.fps}; correct it")
            self.features = {name: _feature(about) for name, about in info["features"].items()}
        self._videos = [name for name, feature in self.features.items() if feature.dtype == "video"]

    def tasks(self) -> dict[int, str]:
        path = "meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl"
        if path not in self._files:
            self._warn(f"{path} is missing, so each episode has the first task that it lists")
            return {}
        tasks: dict[int, str] = {}
        with self._reading(path):
            for row in self._rows(path, ["task_index", "task", "__index_level_0__"]):
                text = row["__index_level_0__" if "__index_level_0__" in row and "task" not in row else "task"]
                if tasks.setdefault(number := _whole(row["task_index"]), _task(text)) != _task(text):
                    raise ValueError(f"task {number} is listed twice")
        return tasks

    def entries(self) -> Iterator[Entry]:
        paths = ["meta/episodes.jsonl"]
        if self.shares_files:
            shards = sorted(path for path in self._files if re.fullmatch(r"meta/episodes/.*\.parquet", path))
            paths = shards or ["meta/episodes/chunk-000/file-000.parquet"]
        columns = ["episode_index", "length", "tasks", "data/chunk_index", "data/file_index"]
        columns += [f"videos/{camera}/{field}" for camera in self._videos for field in _VIDEO_FIELDS]
        seen: set[int] = set()
        used: Counter[str] = Counter()
        for path in paths:
            with self._reading(path):
                for row in self._rows(path, columns):
                    if (entry := self._entry(row, used)).number in seen:
                        raise ValueError(f"episode {entry.number} is listed twice")
                    seen.add(entry.number)
                    yield entry

    def _entry(self, row: dict[str, Any], used: Counter[str]) -> Entry:
        number, tasks = _whole(row["episode_index"]), row.get("tasks") or [""]
        length = None if row.get("length") is None else _whole(row["length"])
        videos = {}
        for camera in self._videos:
            path, span = self._path("video_path", row, f"videos/{camera}", camera), Span()
            start, end = (row.get(f"videos/{camera}/{field}") for field in _VIDEO_FIELDS[2:])
            if self.shares_files:
                if start is None:
                    start = used[path] / self.fps
                    if used[path]:
                        require(
                            number == used[f"after {path}"],
                            f"episodes before number {number} are missing, and without from_timestamp nothing tells "
                            f"whether {path} still has their frames; restore that column in meta/episodes",
                        )
                        self._warn("episodes have no from_timestamp, so they are taken to follow each other in a video")
                    used[path] += _whole(row["length"])
                    used[f"after {path}"] = number + 1
                span = Span(float(start), float(start + _whole(row["length"]) / self.fps if end is None else end))
            videos[camera] = (path, span)
        first, *others = [tasks] if isinstance(tasks, str) else tasks
        tasks = (_task(first), *(_task(other) for other in others if isinstance(other, str)))
        return Entry(number, length, tasks, self._path("data_path", row, "data"), videos)

    def _path(self, template: str, row: dict[str, Any], prefix: str, camera: str = "") -> str:
        """By the dataset's own template, or by the format's usual one if only that finds a file."""
        number = _whole(row["episode_index"])
        chunk, file = (_whole(row.get(f"{prefix}/{field}") or 0) for field in _VIDEO_FIELDS[:2])
        chunk = chunk if self.shares_files else number // self._chunk_size
        fields = {"episode_index": number, "video_key": camera, "chunk_index": chunk, "episode_chunk": chunk}
        fields |= {"file_index": file, "episode_file": file}

        def fill(field: re.Match[str]) -> str:
            return str(fields[field[1]]).zfill(int(field[2] or 0)) if field[1] in fields else field[0]

        usual = _FIELD.sub(fill, _TEMPLATES[self.version[:2], template])
        own = _FIELD.sub(fill, str(self.info.get(template) or usual)).removeprefix("./")
        if own in self._files or usual not in self._files:
            return own
        self._warn(f"the {template} of meta/info.json leads to missing files, so LeRobot's usual paths are used")
        return usual

    def _rows(self, path: str, columns: list[str]) -> Iterator[dict[str, Any]]:
        if path.endswith(".parquet"):
            require_listed(path, self._files)
            with opened(self._root, path) as source, open_table(source) as table:
                rows = table.whole(columns)
            for batch in rows.to_batches(256):
                yield from batch.to_pylist()
            return
        for number, line in enumerate(re.split(r"\r\n?|\n", self._text(path)), 1):
            if line.strip():
                with explained(InputError, f"{self._root}/{path}: line {number} is not JSON", _RESTORE, ValueError):
                    row = json.loads(line)
                yield row

    def _text(self, path: str) -> str:
        require_listed(path, self._files)
        with opened(self._root, path) as source:
            return decode_text(source.read(), lambda warning: self._warn(f"{path}: {warning}"))

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Without its metadata, no part of a dataset can be used."""
        flaws = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)
        with explained(InputError, f"{self._root}/{path} is not as LeRobot writes it", _RESTORE, flaws):
            try:
                yield
            except KeyError as error:
                raise InputError(f"{self._root}/{path} lacks the field {error}; {_RESTORE}") from error
            except UnavailableFile:
                raise
            except UnreadableFile as error:
                raise InputError(f"{self._root}/{error}") from error


def _feature(about: dict[str, Any]) -> Feature:
    details = {**about, **(about.get("info") or {}), **(about.get("video_info") or {})}
    is_depth = bool(details.get("video.is_depth_map") or details.get("is_depth_map"))
    shape = tuple(map(_whole, about.get("shape") or ()))
    return Feature(str(about["dtype"]), shape, is_depth, _names(about.get("names")))


def _names(names: Any) -> list[str]:
    """They come as a list, in groups such as {"motors": [...]}, or as {name: position}."""
    if isinstance(names, dict):
        has_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if has_positions else list(names.values())
    if isinstance(names, list):
        return [name for group in names for name in _names(group)]
    return [names] if isinstance(names, str) else []


def _whole(value: Any) -> int:
    if int(value) != float(value):
        raise ValueError(f"{value} is no whole number")
    return int(value)


def _task(text: Any) -> str:
    """Converters leave separators such as " |  | " where there was no instruction."""
    if not isinstance(text, str | None):
        raise ValueError(f"the task {text} is no text")
    return text.strip() if text and any(map(str.isalnum, text)) else ""
