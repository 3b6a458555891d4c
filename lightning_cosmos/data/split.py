"""Which samples are held out for validation."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.source import SampleSource

Buckets = dict[str, list[Any]]
HeldOut = Mapping[str, int]  # names, each with a hash of its content, or 0 if the source tells none


def by_bucket(source: SampleSource, always: Iterable[str], bucket_of: Callable[[Any], str] | None = None) -> Buckets:
    """In the order of a hash of the name, which neither the seed nor new samples reshuffle."""
    members: Buckets = {bucket: [] for bucket in always}
    for index in sorted(source.indices(), key=lambda index: derive_seed(source.name(index))):
        members.setdefault((bucket_of or source.bucket)(index), []).append(index)
    return dict(sorted(members.items()))


def choose(source: SampleSource, members: Buckets, fraction: float, most: int, seed: int | None = None) -> HeldOut:
    """The first few of each bucket, in an order that a `seed` other than 0 shuffles."""
    if seed:
        members = {b: sorted(them, key=lambda i: derive_seed(seed, source.name(i))) for b, them in members.items()}
    firsts = (bucket[: min(int(len(bucket) * fraction), most)] for bucket in members.values())
    return {source.name(index): _content(source, index) for bucket in firsts for index in bucket}


def follow(source: SampleSource, held: HeldOut) -> HeldOut:
    """`held`, and the new names of those that were renamed or moved. The old ones stay, as they may come back."""
    present = {source.name(index): index for index in source.indices()}
    if not (gone := {content for name, content in held.items() if content and name not in present}):
        return held
    contents = {name: _content(source, index) for name, index in present.items()}
    return {**held, **{name: content for name, content in contents.items() if content in gone}}


def _content(source: SampleSource, index: Any) -> int:
    return derive_seed(version) if (version := source.version(index)) else 0
