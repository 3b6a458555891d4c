"""Indexing LeRobot datasets: v2.0 and v2.1 with files for each episode, and v3.0 with shared files."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.indexing import Candidate, Reader, chosen
from lightning_cosmos.data.episodes.lerobot_meta import Entry, Meta
from lightning_cosmos.data.episodes.parquet import Table, open_table, release_memory
from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Camera, Found, Part, opened, require_listed
from lightning_cosmos.data.episodes.records import NO_ACTION, Columns, Episode
from lightning_cosmos.data.episodes.videos import Clock, Videos
from lightning_cosmos.errors import listed
from lightning_cosmos.media.pictures import decode_image
from lightning_cosmos.storage.reading import UnreadableFile

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_NUMERIC = ("float", "int", "uint", "bool")
_STATE = "observation.state"
_THREADS = 8


class LeRobotReader(Reader):
    def __init__(self, root: str, files: dict[str, str], columns: Columns) -> None:
        super().__init__(root, files, columns)
        self._meta = meta = Meta(root, files, self._warn)
        self.format, self.fps = f"LeRobot {meta.version}", meta.fps
        if not meta.shares_files:
            self.threads = min(_THREADS, os.cpu_count() or 1) if storage.is_local(root) else _THREADS
        self._tasks, self._videos = meta.tasks(), Videos(root, files)
        self._spans: tuple[str, dict[int, tuple[int, int]]] = ("", {})  # of the last shared file
        self._tables: dict[int, str] = {}  # each listed episode's file
        self._overlaps: dict[tuple[int, str], int] = {}  # an episode and its video: another that claims those frames
        self._cameras = self._choose_cameras(columns.cameras, self._survey())
        numeric = {
            name: math.prod(feature.shape)
            for name, feature in meta.features.items()
            if feature.dtype.startswith(_NUMERIC) and name not in _BOOKKEEPING
        }
        self.declared_widths = numeric
        self.declared_names = {name: meta.features[name].names for name in numeric}
        self._actions = self._choose_actions(columns.actions, numeric)
        self._state = self._choose_state(columns.state, numeric)
        self._keys = (*self._actions, *self._state)
        if "libero" in f"{storage.name(root)} {meta.info.get('robot_type')} {meta.info.get('repo_id')}".lower():
            self._warn(
                "LeRobot's LIBERO pictures are turned by 180 degrees, and so mirror those of NVIDIA's LIBERO policy; "
                "they are used as stored, so turn the simulator's pictures likewise when you run the policy"
            )

    def candidates(self) -> Iterator[Candidate]:
        for entry in self._meta.entries():
            name = f"episode_{entry.number:06d}"
            yield name, partial(self._examine, name, entry)
        release_memory()

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def _survey(self) -> set[str]:
        """Warns where the metadata disagrees with itself or the files, and returns the cameras that have a video."""
        filmed, totals = set(), {"total_episodes": 0, "total_frames": 0}
        unlisted = {path for path in self.files if path.startswith("data/") and path.endswith(".parquet")}
        claims: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
        for entry in self._meta.entries():
            self._tables[entry.number] = entry.data
            for path, (start, end) in entry.videos.values():  # an end that is merely generous does no harm
                claims[path].append((start, min(end, start + (entry.length or 1) / self._meta.fps), entry.number))
            filmed |= {camera for camera, (path, _) in entry.videos.items() if path in self.files}
            unlisted.discard(entry.data)
            totals["total_episodes"] += 1
            totals["total_frames"] += entry.length or 0
        for path in claims.keys() & self.files.keys():
            reach, holder = -math.inf, 0
            for start, end, number in sorted(claims[path]):
                if start < reach - 0.5 / self._meta.fps and number != holder:
                    self._overlaps[number, path] = holder
                    self._overlaps.setdefault((holder, path), number)
                reach, holder = max((reach, holder), (end, number))
        for name, total in totals.items():
            if (declared := self._meta.info.get(name, total)) != total:
                self._warn(
                    f"meta/info.json gives {name} as {declared}, but the list of episodes, which is used, {total}"
                )
        if unlisted:
            self._warn(
                f"no listed episode is in {listed(sorted(unlisted), 2)}; if one should be, restore the meta folder"
            )
        if isinstance(splits := self._meta.info.get("splits"), dict) and set(splits) - {"train"}:
            self._warn(f"the splits of meta/info.json ({listed(splits)}) are not used: any episode may be trained on")
        return filmed

    def _choose_cameras(self, names: Sequence[str] | None, filmed: set[str]) -> list[str]:
        usable = []
        for name, feature in self._meta.features.items():
            if feature.dtype not in ("video", "image"):
                if not feature.dtype.startswith((*_NUMERIC, "string")):
                    self._warn(f"{name} is left out: meta/info.json gives it the unknown dtype {feature.dtype!r}")
                continue
            is_rgb = not feature.shape or (len(feature.shape) == 3 and 3 in (feature.shape[0], feature.shape[2]))
            flaw = None
            if feature.dtype == "video" and name not in filmed:
                flaw = "it is declared, but has no video files"
            elif feature.is_depth or not is_rgb:
                flaw = "it holds depth, or other pictures than RGB"
            elif names is None and "depth" in name.lower():
                flaw = "by its name it holds depth; to use it all the same, name it in --data.cameras"
            if flaw is None:
                usable.append(name)
            elif names is None:
                self._warn(f"the camera {name} is left out: {flaw}")
        if names is None and not usable:
            self.obstacles.append("the dataset has no RGB camera with files; download its videos too")
        return usable if names is None else chosen("cameras", names, usable)

    def _choose_actions(self, names: Sequence[str] | None, numeric: dict[str, int]) -> list[str]:
        if names:
            return chosen("actions", names, numeric)
        if "action" in numeric:
            return ["action"]
        likely = [name for name in numeric if "action" in name and not name.startswith("annotation")]
        columns = [f"{name} ({numeric[name]})" for name in dict.fromkeys([*likely, *numeric])]
        self.obstacles.append(
            f"{NO_ACTION}. Its numeric features, with their declared widths: {listed(columns, 40)}. "
            f"Choose the actions, such as with --data.actions '[{','.join(likely or ['a', 'b'])}]'"
        )
        return []

    def _choose_state(self, names: Sequence[str] | None, numeric: dict[str, int]) -> list[str]:
        if names is not None:
            return chosen("state", names, numeric)
        if _STATE in numeric:
            return [_STATE]
        pieces = [name for name in numeric if name.startswith(f"{_STATE}.")]
        outcome = f"joins {listed(pieces, 40)}" if pieces else "is empty"
        self._warn(f"there is no {_STATE}, so the state {outcome}; to choose, use --data.state '[a,b]'")
        return pieces

    def _examine(self, name: str, entry: Entry) -> Found:
        require_listed(entry.data, self.files)
        for path, _ in (entry.videos[key] for key in self._cameras if key in entry.videos):
            if (other := self._overlaps.get((entry.number, path))) is not None:
                field = "from_timestamp and to_timestamp in meta/episodes" if self._meta.shares_files else "video_path"
                raise UnreadableFile(
                    f"its part of {path} overlaps that of episode {other}, so one has the other's pictures; "
                    f"correct the {field}, or merge the datasets again"
                )
        notes: list[str] = []
        with opened(self.root, entry.data) as source, open_table(source) as table:
            first, count = self._rows_of(entry, table)
            if not count or entry.length not in (None, count):
                raise UnreadableFile(
                    f"the episode has {count} rows, but its listed length is {entry.length}; {COPY_AGAIN}"
                )
            part = Part("parquet", entry.data, source.stamp, self._keys, first)
            actions, state = (
                {key: table.numbers(key, first, count) for key in keys} for keys in (self._actions, self._state)
            )
            extras = {
                key: table.values(key, first, count)[:, 0]
                for key in ("timestamp", "frame_index", "episode_index", "task_index", "next.success")
                if key in table.names
            }
            if any((extras[key][1:] < extras[key][:-1]).any() for key in ("timestamp", "frame_index") if key in extras):
                raise UnreadableFile("the episode's rows are out of order; sort them by frame_index")
            embedded = {key: _embedded(table, part, key, count) for key in self._cameras if key not in entry.videos}
        if "episode_index" in extras and (extras["episode_index"] != entry.number).any():
            self._require_no_copy(entry, extras["episode_index"][0].item())
            notes.append(
                "the rows have another episode_index than the episode. That is harmless if episodes were renumbered "
                "with their videos; if not, restore the data folder"
            )
        clock = Clock(self._meta.fps, extras.get("timestamp"), extras.get("frame_index"))
        cameras = {
            key: embedded.get(key) or self._videos.camera(*entry.videos[key], count, clock, notes)
            for key in self._cameras
        }
        tasks = [self._tasks.get(number) for number in dict.fromkeys(extras.get("task_index", np.zeros(0)).tolist())]
        if len(tasks) > 1:
            notes.append("the task changes midway, and the first is used throughout")
        if self._tasks and None in tasks:
            notes.append("a task_index is not in the table of tasks, so the episode has the first task that it lists")
        task = tasks[0] if tasks and tasks[0] is not None else entry.tasks[0]
        if any(entry.tasks) and task not in entry.tasks:
            notes.append(
                "the task that task_index gives, which is used, is not among the episode's listed tasks; "
                "if datasets were merged, renumber task_index to fit the table of tasks"
            )
        success = bool((extras["next.success"] > 0).any()) if "next.success" in extras else None
        return Found(Episode(entry.number, name, count, task, "", success), part, actions, state, cameras, notes)

    def _rows_of(self, entry: Entry, table: Table) -> tuple[int, int]:
        """The first row and their number. The rows' own episode_index says so more reliably than the metadata."""
        if not self._meta.shares_files or not table.rows:
            return 0, table.rows
        if self._spans[0] != entry.data:
            numbers = table.values("episode_index", 0, table.rows)[:, 0]
            edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), table.rows]
            runs = zip(numbers[edges[:-1]].tolist(), edges, np.diff(edges).tolist(), strict=False)
            self._spans = entry.data, {number: (first, count) for number, first, count in runs}
        return self._spans[1].get(entry.number, (0, 0))

    def _require_no_copy(self, entry: Entry, owner: int) -> None:
        """Subsets and merges leave old numbers in the rows, so only equal content shows a file to be another's."""
        if owner == entry.number or (path := self._tables.get(owner, "")) not in self.files:
            return
        with opened(self.root, entry.data) as own, opened(self.root, path) as other:
            is_copy = own.digest() == other.digest()
        if is_copy:
            raise UnreadableFile(f"{entry.data} holds the rows of episode {owner}, as {path} does; {COPY_AGAIN}")


def _embedded(table: Table, numbers: Part, camera: str, count: int) -> Camera:
    content = hashlib.sha256()
    for step, data in enumerate(table.encoded_pictures(camera, range(numbers.first, numbers.first + count))):
        content.update(data)
        if step in (0, count - 1):
            height, width, _ = decode_image(data).shape
    return Camera(numbers._replace(keys=(camera,)), (height, width), content.hexdigest())
