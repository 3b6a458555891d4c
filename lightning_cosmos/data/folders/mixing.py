"""How much of training each bucket and each subfolder gets."""

import bisect
import difflib
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.folders.bucket_sizes import AUTO, spelled
from lightning_cosmos.data.folders.buckets import Bucket
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.stream import Part
from lightning_cosmos.errors import InputError, listed, printable, require

_MOST_GROWTH = 8  # of an automatic batch size; each sample also brings its text, whatever its size
_WEIGHTS = (1e-6, 1e6)
_QUOTES = "Put a name such as 007, 1.10 or no in quotes."


class BatchSizes:
    """`data.bucket_batch_sizes`."""

    def __init__(self, chosen: str | Mapping[Any, int] | None) -> None:
        example = "such as {image: 8, x33: 2, 832x480x93: 1}"
        self.is_automatic = chosen == AUTO
        is_valid = self.is_automatic or isinstance(chosen, Mapping | None)
        require(is_valid, f"data.bucket_batch_sizes is '{str(chosen)[:40]}'. Use auto, or a mapping {example}.")
        self.chosen: dict[str, int] = {}
        for given, size in chosen.items() if isinstance(chosen, Mapping) else ():
            key, problem = re.sub(r"^(?=\d+$)", "x", spelled(given)), f"data.bucket_batch_sizes has '{str(given)[:40]}'"
            remedy = f"Name image, video, a size, a length or a whole bucket, {example}."
            require(re.fullmatch(r"image|video|(\d+x\d+)?(x\d+)?", key) and key, f"{problem}. {remedy}")
            require(key not in self.chosen, f"{problem} twice. Keep one.")
            require(isinstance(size, int) and size >= 1, f"{problem} at {size}; use 1 or more.")
            self.chosen[key] = size

    def of(self, bucket: Bucket, usual: int, own: Bucket, valid_frames: range) -> int:
        """`usual` is the batch size for `own`, the config's size and length."""
        if not self.is_automatic:
            return next((self.chosen[key] for key in _keys(bucket) if key in self.chosen), usual)
        own_tokens, tokens = (b.width * b.height * bisect.bisect(valid_frames, b.frames) for b in (own, bucket))
        return usual * min(max(own_tokens // tokens, 1), _MOST_GROWTH)  # a multiple, so that layouts agree

    def warnings(self, of_files: Iterable[Bucket]) -> list[str]:
        buckets = sorted(set(of_files)) if self.chosen else []
        if not (unused := [key for key in self.chosen if not any(key in _keys(bucket) for bucket in buckets)]):
            return []
        names = listed([bucket.name for bucket in buckets])
        return [f"no file is in {listed(unused)} of data.bucket_batch_sizes. The buckets are {names} (width first)"]


def _keys(bucket: Bucket) -> tuple[str, ...]:
    """The first that is given decides."""
    kind = "image" if bucket.frames == 1 else "video"
    size, length = f"{bucket.width}x{bucket.height}", f"x{bucket.frames}"
    return (bucket.name, length, kind, size) if kind == "image" else (bucket.name, length, size, kind)


class FolderWeights:
    """`data.folder_weights`. A file has the weight of the innermost folder that has one, or else 1."""

    def __init__(self, chosen: str | Mapping[Any, float] | None) -> None:
        example = "such as {mine: 3, stock/old: 0.5}, with a space after each colon"
        require(
            isinstance(chosen, Mapping | None), f"data.folder_weights is '{str(chosen)[:40]}'. Use a mapping {example}."
        )
        self.chosen: dict[str, Fraction] = {}
        self._by_folder: dict[str, Fraction] = {}
        for given, weight in chosen.items() if isinstance(chosen, Mapping) else ():
            folder = _plain(posixpath.normpath(str(given).replace("\\", "/")))
            problem = f"data.folder_weights has {printable(str(given))}"
            require(not isinstance(given, bool | float | None), f"{problem}, which is no name. {_QUOTES}")
            is_valid = isinstance(weight, int | float) and (weight == 0 or _WEIGHTS[0] <= weight <= _WEIGHTS[1])
            require(is_valid, f"{problem} at {weight}; use 0, or a number from {_WEIGHTS[0]:g} to {_WEIGHTS[1]:g}.")
            require(folder not in self.chosen, f"{problem} twice. Keep one.")
            self.chosen[folder] = Fraction(weight).limit_denominator(1_000_000)

    def of(self, entry: Entry) -> Fraction:
        return self._of_folder(_parent(entry))

    def _of_folder(self, path: str) -> Fraction:
        if path not in self._by_folder:
            self._by_folder[path] = next((self.chosen[f] for f in _outwards(path) if f in self.chosen), Fraction(1))
        return self._by_folder[path]

    def _counts(self, entries: Sequence[Entry]) -> Counter[Fraction]:
        """The number of files of each weight, in the order of their first files."""
        counts: Counter[Fraction] = Counter()
        for folder, files in Counter(map(_parent, entries)).items():
            counts[self._of_folder(folder)] += files
        return counts

    def total(self, entries: Sequence[Entry]) -> Fraction:
        if not self.chosen:
            return Fraction(len(entries))
        return sum((weight * count for weight, count in self._counts(entries).items()), Fraction())

    def in_order(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """The heaviest first, and without those of weight 0."""
        return sorted(filter(self.of, entries), key=lambda e: -float(self.of(e))) if self.chosen else entries

    def parts(self, ordered: Sequence[Entry]) -> list[Part]:
        """Of a bucket's files, as `in_order` gives them. None if all weigh the same."""
        counts = self._counts(ordered if self.chosen else ())
        total = sum(weight * count for weight, count in counts.items())
        return [Part(count, weight * count / total) for weight, count in counts.items()] if len(counts) > 1 else []

    def require_found(self, entries: Sequence[Entry]) -> None:
        if not self.chosen:
            return
        present = {folder for path in set(map(_parent, entries)) for folder in _outwards(path)}
        for folder in (folder for folder in self.chosen if folder not in present):
            nearest = difflib.get_close_matches(folder, present, 1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Give a subfolder by its path inside data.root."
            hint += f" {_QUOTES}" * folder.isdigit()
            raise InputError(printable(f"data.folder_weights has {folder}, which holds no usable file. {hint}"))
        require(self.total(entries), "data.folder_weights gives every file the weight 0. Raise one.")


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path)  # macOS stores accents apart from their letters


def _parent(entry: Entry) -> str:
    return entry.path.rpartition("/")[0]


def _outwards(folder: str) -> Iterator[str]:
    """This folder and those around it, up to the root, which is `.`."""
    path = _plain(folder)
    while path:
        yield path
        path = path.rpartition("/")[0]
    yield "."


def step_shares(
    steps: Mapping[str, Fraction], of_images: Collection[str], image_fraction: float | None
) -> dict[str, Fraction]:
    """`steps` are those that each bucket needs for one pass. `image_fraction` overrules what the images' come to."""
    require(any(steps.values()), "Only held-out files have a weight above 0. Lower data.val_fraction, or raise one.")
    totals = {kind: sum(n for name, n in steps.items() if (name in of_images) == kind) for kind in (True, False)}
    images = Fraction(totals[True], sum(totals.values()))
    if image_fraction is not None and all(totals.values()):
        images = Fraction(image_fraction).limit_denominator(1_000_000)
    parts = {True: images, False: 1 - images}
    return {name: n and parts[name in of_images] * n / totals[name in of_images] for name, n in steps.items()}


def well_spread(shares: Mapping[str, Fraction]) -> dict[str, Fraction]:
    """In the order for the stream: rare buckets then get a turn early, and similar ones do not follow each other."""
    return dict(sorted(shares.items(), key=lambda item: (-item[1], derive_seed(item[0]))))
