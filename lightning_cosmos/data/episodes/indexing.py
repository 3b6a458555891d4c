"""One pass over a dataset's episodes: which are usable, and their statistics."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from lightning_cosmos.data.episodes.dataset import IndexedDataset, joined
from lightning_cosmos.data.episodes.parts import Found, Part
from lightning_cosmos.data.episodes.records import Columns, Episode, Skipped
from lightning_cosmos.data.episodes.summaries import Tally
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.media.pictures import Size
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile

Candidate = tuple[str, Callable[[], Found]]  # an episode's name, and what reads it

_PROGRESS_SECONDS = 30


class Reader(ABC):
    """A format's view of a dataset. What it says is used after its episodes have been read."""

    format: str
    fps: float | None = None
    threads = 1

    def __init__(self, root: str, files: dict[str, str], columns: Columns) -> None:
        self.root, self.files = root, files
        self.warnings: list[str] = []
        self.obstacles = [
            f"--data.{option} is empty, but a policy needs {option}; name at least one, or leave the option out"
            for option, names in (("cameras", columns.cameras), ("actions", columns.actions))
            if names is not None and not names
        ]
        self.declared_widths: dict[str, int] = {}
        self.declared_names: dict[str, list[str]] = {}

    @abstractmethod
    def candidates(self) -> Iterator[Candidate]: ...


def chosen(option: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    require(not isinstance(names, str), f"--data.{option} takes a list: --data.{option} '[{names}]'")
    for name in names:
        require(name in known, f"--data.{option}: the dataset has no usable {name}. It has: {listed(known, 40)}")
    require(len(set(names)) == len(names), f"--data.{option} names a feature twice; give each once")
    return list(names)


class _Shape(NamedTuple):
    """What the episodes of a dataset must agree in."""

    actions: tuple[tuple[str, int], ...] = ()
    state: tuple[tuple[str, int], ...] = ()
    cameras: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join([*(f"{name} of width {width}" for name, width in self.actions + self.state), *self.cameras])


class _Group:
    """The episodes of one shape."""

    def __init__(self, shape: _Shape) -> None:
        self.shape = shape
        self.episodes: list[Episode] = []
        self.parts: dict[str, tuple[Part, ...]] = {}
        self.sizes: dict[str, Counter[Size]] = defaultdict(Counter)
        self.notes: dict[str, list[str]] = defaultdict(list)
        widths = [sum(width for _, width in features) for features in shape[:2]]
        self.tallies = {is_rollout: [Tally(width) for width in widths] for is_rollout in (False, True)}

    def add(self, found: Found) -> None:
        episode = found.episode
        content = hashlib.sha256(ascii([episode.task, episode.success, episode.frames]).encode())
        for tally, features in zip(self.tallies[episode.is_rollout], (found.actions, found.state), strict=True):
            tally.add(values := joined(features.values(), episode.frames))
            content.update(values.tobytes())
        for name, camera in found.cameras.items():
            self.sizes[name][camera.size] += 1
            content.update(camera.digest.encode())
        for note in dict.fromkeys(found.notes + ["the task is blank"] * (not episode.task)):
            self.notes[note].append(episode.name)
        self.episodes.append(episode._replace(version=content.hexdigest()[:16]))
        self.parts[episode.name] = (found.numbers, *(camera.part for camera in found.cameras.values()))

    def rank(self, declared: dict[str, int]) -> tuple[int, int, bool]:
        is_declared = all(declared.get(name, width) == width for name, width in self.shape.actions + self.shape.state)
        return sum(not episode.is_rollout for episode in self.episodes), len(self.episodes), is_declared


def build_index(reader: Reader) -> IndexedDataset:
    groups: dict[_Shape, _Group] = {}
    skipped = []
    for found in _examined(reader):
        if isinstance(found, Skipped):
            skipped.append(found)
            continue
        widths = (
            tuple((name, value.shape[1]) for name, value in part.items()) for part in (found.actions, found.state)
        )
        shape = _Shape(next(widths), next(widths), tuple(found.cameras))
        if shape not in groups:
            groups[shape] = _Group(shape)
        groups[shape].add(found)

    kept = max(groups.values(), key=lambda group: group.rank(reader.declared_widths), default=_Group(_Shape()))
    for group in groups.values():
        reason = f"it has {group.shape}, but the dataset has {kept.shape}; move it to a dataset of its own"
        if group.shape[:2] == kept.shape[:2] and (
            shared := [c for c in kept.shape.cameras if c in group.shape.cameras]
        ):
            odd = sorted(set(group.shape.cameras) ^ set(kept.shape.cameras))
            reason += f", or do without {listed(odd)}: --data.cameras '[{','.join(shared)}]'"
        skipped += [Skipped(episode.name, reason) for episode in group.episodes if group is not kept]
    cameras = {name: sizes.most_common(1)[0][0] for name, sizes in kept.sizes.items()}
    actions, state = kept.tallies[all(episode.is_rollout for episode in kept.episodes)]
    return IndexedDataset(
        root=reader.root,
        format=reader.format,
        fps=reader.fps,
        cameras=cameras,
        state_widths=dict(kept.shape.state),
        action_widths=dict(kept.shape.actions),
        dimension_names={
            name: reader.declared_names[name]
            for name, width in kept.shape.actions + kept.shape.state
            if len(reader.declared_names.get(name, ())) == width
        },
        skipped=skipped,
        warnings=list(dict.fromkeys([*reader.warnings, *_warnings(kept, cameras, reader.declared_widths)])),
        obstacles=reader.obstacles,
        action_summary=actions.summary(),
        state_summary=state.summary(),
        episodes=kept.episodes,
        parts=kept.parts,
    )


def _warnings(group: _Group, cameras: dict[str, Size], declared: dict[str, int]) -> Iterator[str]:
    for name, width in group.shape.actions + group.shape.state:
        if declared.get(name, width) != width:
            yield f"{name} is declared with width {declared[name]}, but its rows have {width}, which is used"
    for name, (height, width) in cameras.items():
        if len(group.sizes[name]) > 1:
            yield f"the episodes of {name} differ in size; all are stretched to the commonest, {width}x{height}"
    for note, names in group.notes.items():
        yield f"in {len(names):,} of {len(group.episodes):,} episodes ({listed(names, 2)}), {note}"


def _examined(reader: Reader) -> Iterator[Found | Skipped]:
    """In order, and a few at a time, as each holds an episode's numbers."""
    candidates, done, told = reader.candidates(), 0, time.monotonic()
    with ThreadPoolExecutor(reader.threads) as pool:
        while batch := list(islice(candidates, 4 * reader.threads if reader.threads > 1 else 1)):
            yield from pool.map(_examine, batch) if reader.threads > 1 else map(_examine, batch)
            done += len(batch)
            if time.monotonic() - told > _PROGRESS_SECONDS:
                log.warning(f"still indexing {reader.root}, which is done once: {done:,} episodes so far")
                told = time.monotonic()


def _examine(candidate: Candidate) -> Found | Skipped:
    name, read = candidate
    try:
        return read()
    except UnavailableFile:  # an outage must not shrink the dataset
        raise
    except UnreadableFile as error:
        return Skipped(name, str(error))
