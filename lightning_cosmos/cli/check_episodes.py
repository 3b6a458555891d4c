"""`cosmos check` on robot data: which episodes, cameras and features training will use."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lightning_cosmos.cli.check_output import print_report, print_warnings, write_sheet
from lightning_cosmos.data.episodes.records import Episode, EpisodeDataset, Summary
from lightning_cosmos.errors import listed

_LISTED = 50
_TASK_CHARACTERS = 70
_OUTCOMES = {True: "success", False: "failure", None: "unknown"}


def report_episodes(dataset: EpisodeDataset, *, as_json: bool = False, sheet: str | None = None) -> int:
    """Print the report, draw the contact sheet if a file is given, and return the exit code."""
    if as_json:
        json.dump(_as_json(dataset), sys.stdout, indent=1)
        print()
    else:
        print_report(_lines(dataset))
    print_warnings(dataset.warnings)
    if sheet is not None and dataset.episodes:
        from lightning_cosmos.data.episodes.contact_sheet import draw_episode_sheet  # loads matplotlib

        write_sheet(draw_episode_sheet(dataset), sheet)
    return 0 if dataset.episodes else 1


def _constant(summary: Summary) -> list[int]:
    return np.flatnonzero(summary.min == summary.max).tolist()


def _outcomes(dataset: EpisodeDataset) -> dict[str, int]:
    counts = Counter(episode.success for episode in dataset.episodes)
    return {name: counts[success] for success, name in _OUTCOMES.items()}


def _as_json(dataset: EpisodeDataset) -> dict[str, Any]:
    fields = ("name", "frames", "task", "success", "is_rollout", "is_validation")
    return {
        "format": dataset.format,
        "fps": dataset.fps,
        "cameras": list(dataset.cameras),
        "camera_sizes": {name: {"height": size[0], "width": size[1]} for name, size in dataset.cameras.items()},
        "action_width": sum(dataset.action_widths.values()),
        "action_features": dataset.action_widths,
        "constant_action_dimensions": _constant(dataset.action_summary),
        "state_width": sum(dataset.state_widths.values()),
        "state_features": dataset.state_widths,
        "constant_state_dimensions": _constant(dataset.state_summary),
        "outcomes": _outcomes(dataset),
        "episodes": [{"index": it.number, **{name: getattr(it, name) for name in fields}} for it in dataset.episodes],
        "skipped": [skipped._asdict() for skipped in dataset.skipped],
        "warnings": dataset.warnings,
    }


def _lines(dataset: EpisodeDataset) -> Iterator[str]:
    episodes, skipped = dataset.episodes, dataset.skipped
    width = min(max((len(episode.name) for episode in episodes[:_LISTED]), default=0), 60)
    for heading, count, lines in (
        ("Usable:", len(episodes), [f"  {it.name:{width}}  {_describe(it)}" for it in episodes[:_LISTED]]),
        ("Skipped:", len(skipped), [f"  {path}: {reason}" for path, reason in skipped[:_LISTED]]),
    ):
        yield from [heading, *lines] if count else ()
        if count > _LISTED:
            yield f"  ... and {count - _LISTED:,} more (--json lists all)"
    yield f"Format:   {dataset.format}" + (f", {dataset.fps:.5g} fps" if dataset.fps else "")
    if episodes:
        cameras = [f"{name} ({size[1]}x{size[0]})" for name, size in dataset.cameras.items()]
        yield f"Cameras:  {', '.join(cameras) or 'none'}"
        yield f"Actions:  {_features(dataset.action_widths, dataset.action_summary)}"
        yield f"State:    {_features(dataset.state_widths, dataset.state_summary)}"
        blank = sum(not episode.task for episode in episodes)
        yield f"Tasks:    {len({episode.task for episode in episodes} - {''}):,} (episodes with none: {blank:,})"
    if any(episode.success is not None for episode in episodes):
        yield f"Outcomes: {', '.join(f'{name}: {count:,}' for name, count in _outcomes(dataset).items())}"
    yield (
        f"{len(episodes):,} usable episodes (frames: {sum(it.frames for it in episodes):,}, "
        f"rollouts: {sum(it.is_rollout for it in episodes):,}), {len(skipped):,} skipped"
    )


def _describe(episode: Episode) -> str:
    marks = ["rollout"] * episode.is_rollout + ["validation"] * episode.is_validation
    marks += [_OUTCOMES[episode.success]] * (episode.success is not None)
    task = episode.task[:_TASK_CHARACTERS] + "..." * (len(episode.task) > _TASK_CHARACTERS)
    return f"{episode.frames:>5} frames  {task or '(no task)'}" + f"  [{', '.join(marks)}]" * bool(marks)


def _features(widths: dict[str, int], summary: Summary) -> str:
    constant = [str(dimension) for dimension in _constant(summary)]
    text = " + ".join(f"{name} ({width})" for name, width in widths.items()) or "none"
    return text + f"; constant dimensions: {listed(constant, 12)}" * bool(constant)
