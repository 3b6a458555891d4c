"""Several datasets as one robot's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.records import IMITATED, Columns, EpisodeDataset, Summary
from lightning_cosmos.errors import listed, printable, require

MAX_TASKS = 256  # that a checkpoint lists


def open_together(
    roots: Sequence[str], rollouts: Sequence[str], columns: Columns, needs_actions: bool = True
) -> list[EpisodeDataset]:
    datasets = [open_dataset(root, columns, needs_actions=needs_actions) for root in [*roots, *rollouts]]
    for dataset in datasets:
        _require_alike(dataset, datasets[0])
    _compare_names(datasets)
    for dataset in datasets[len(roots) :]:
        unknown = next((episode.name for episode in dataset.episodes if episode.success is None), "")
        require(
            not unknown,
            f"{printable(unknown)} in {storage.redact(dataset.root)} does not say whether it succeeded. Rollouts need "
            "a `next.success` column or a `success` attribute; demonstrations go in --data.root.",
        )
        dataset.episodes = [episode._replace(is_rollout=True) for episode in dataset.episodes]
        dataset.warnings = [warning for warning in dataset.warnings if not warning.endswith(IMITATED)]
    return datasets


def _require_alike(dataset: EpisodeDataset, first: EpisodeDataset) -> None:
    place = storage.redact(dataset.root)
    features: dict[str, tuple[Any, Any]] = {
        "cameras": (set(first.cameras), set(dataset.cameras)),
        "state": (list(first.state_widths.items()), list(dataset.state_widths.items())),
        "actions": (list(first.action_widths.items()), list(dataset.action_widths.items())),
    }
    for option, (own, other) in features.items():
        require(
            own == other,
            f"{storage.redact(first.root)} has the {option} {sorted(own)}, and {place} has {sorted(other)}. Choose "
            f"features that they share with --data.{option}.",
        )


def _compare_names(datasets: Sequence[EpisodeDataset]) -> None:
    """Features of one width may still hold other joints, or the same in another order."""
    seen: dict[tuple[str, tuple[str, ...]], str] = {}
    for dataset in datasets:
        place = storage.redact(dataset.root)
        for feature, names in dataset.dimension_names.items():
            for (other_feature, others), other_place in seen.items():
                if other_feature != feature or list(others) == names:
                    continue
                at = next(i for i, name in enumerate(names) if name != others[i])
                contrast = printable(
                    f"dimension {at} of {feature} is {names[at]} in {place}, but {others[at]} in {other_place}"
                )
                require(
                    sorted(names) != sorted(others),
                    f"{contrast}: they have the same names in another order. Reorder the first one's values, and "
                    f"its names in meta/info.json, to {printable(listed(others, 40))}.",
                )
                dataset.warnings.append(f"{contrast}; if they mean different things, train on these datasets apart")
            seen.setdefault((feature, tuple(names)), place)


def statistics_of(datasets: Sequence[EpisodeDataset]) -> dict[str, list[float]]:
    """Those of the demonstrations, if there are any. The median of several datasets is that of their medians."""
    shown = [d for d in datasets if not all(episode.is_rollout for episode in d.episodes)] or datasets
    parts = {"actions": [d.action_summary for d in shown], "proprio": [d.state_summary for d in shown]}
    return {f"{part}_{name}": values.tolist() for part in parts for name, values in _pooled(parts[part]).items()}


def _pooled(summaries: list[Summary]) -> dict[str, np.ndarray]:
    steps, low, high, means, stds, medians = map(np.array, zip(*summaries, strict=True))
    shares = steps / steps.sum()
    mean = shares @ means
    std = np.sqrt(shares @ (stds**2 + (means - mean) ** 2))
    return {"min": low.min(0), "max": high.max(0), "mean": mean, "std": std, "median": np.median(medians, axis=0)}


def commonest_tasks(datasets: Sequence[EpisodeDataset]) -> list[str]:
    counts = Counter(episode.task for dataset in datasets for episode in dataset.episodes)
    return [task for task, _ in counts.most_common(MAX_TASKS)]
