"""Which videos one `cosmos sample` makes, and what their files are called."""

import itertools
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.errors import require
from lightning_cosmos.media.writing import SUFFIXES
from lightning_cosmos.modules.inputs import refuse_dicts

MAX_VIDEOS = 100_000
Prompts = str | Sequence[str | Sequence[str]]


class Video(NamedTuple):
    number: int  # of its prompt, from 0
    prompts: list[str]  # one, or one for each chunk
    seed: int


def planned_videos(prompt: Prompts, seed: int | Collection[int]) -> list[Video]:
    """Each prompt with each seed."""
    refuse_dicts(prompt)
    prompts, seeds = [prompt] if isinstance(prompt, str) else prompt, seed if isinstance(seed, Collection) else [seed]
    check_count(len(prompts) * len(seeds))
    return [
        Video(number, [texts] if isinstance(texts, str) else list(texts), int(each))
        for number, texts in enumerate(prompts)
        for each in dict.fromkeys(seeds)
    ]


def check_count(videos: int) -> None:
    require(1 <= videos <= MAX_VIDEOS, f"These prompts and seeds make {videos:,} videos; ask for 1 to {MAX_VIDEOS:,}.")


def chosen_suffix(out: storage.Location | None) -> str | None:
    """None if `out` is a folder, or is not given."""
    suffix = os.path.splitext(out or "")[1].lower()
    if suffix in SUFFIXES:
        return suffix
    require(not suffix or os.path.isdir(out or ""), f"--out must end in {', '.join(SUFFIXES)} or /, not {suffix}.")
    return None


def file_names(videos: Sequence[Video], out: storage.Location | None, suffix: str) -> list[storage.Location]:
    """They do not depend on which rank makes a video."""
    if len(videos) == 1 and not out:
        return [_unused(f"sample-{{}}{suffix}")]
    if out and chosen_suffix(out):
        if len(videos) == 1:
            return [out]
        start = f"{os.path.splitext(out)[0]}-"
    else:
        start = f"{os.fspath(out or _unused('samples-{}')).rstrip('/')}/"
    return [f"{start}{video.number:03d}-seed{video.seed}{suffix}" for video in videos]


def _unused(pattern: str) -> str:
    return next(name for number in itertools.count() if not os.path.exists(name := pattern.format(number)))
