"""Which size and length each file trains at."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_cosmos.data.folders.bucket_sizes import Size, ValidSizes, apart, items_of, lengths_for, sizes_for
from lightning_cosmos.data.folders.index import Entry, FolderIndex, too_short
from lightning_cosmos.media.frames import resampled_length

_SAME_SHAPE = 1.1  # NVIDIA's sizes for one aspect ratio differ by up to 9% between its tables
_SAME_AREA = 1.25


class Bucket(NamedTuple):
    width: int
    height: int
    frames: int  # 1 for images

    @property
    def name(self) -> str:
        return f"{self.width}x{self.height}x{self.frames}"

    @classmethod
    def named(cls, name: str) -> "Bucket":
        return cls(*map(int, name.split("x")))

    @classmethod
    def among(cls, names: Iterable[object]) -> list["Bucket"]:
        """Of a checkpoint's names for its stream's buckets, those that are sizes."""
        return [cls.named(str(name)) for name in names if re.fullmatch(r"\d+x\d+x\d+", str(name))]


def cropped(entry: Entry, width: int, height: int) -> float:
    """The share of the file's picture that is cut off when it covers this size."""
    return 1 - 1 / apart(entry.width * height, entry.height * width)


class BucketTable:
    """A file's bucket depends on that file alone, so adding files moves no other."""

    def __init__(self, sizes: object, lengths: object, own: Bucket, fps: float | None, valid: ValidSizes) -> None:
        """`sizes` and `lengths` are `data.buckets` and `data.bucket_frames`. For None, `own` gives the only one."""
        own_size, self.fps = Size(own.width, own.height), fps
        size_items = items_of("data.buckets", f"{own.width}x{own.height}" if sizes is None else sizes)
        length_items = items_of("data.bucket_frames", own.frames if lengths is None else lengths)
        self.options = {
            "data.buckets": None if sizes is None else ",".join(size_items),
            "data.bucket_frames": None if lengths is None else ",".join(length_items),
        }
        usual = lengths_for(length_items, own.frames, valid)
        for_clips: dict[Size, set[int]] = defaultdict(set)
        for size in (size for item in size_items for size in sizes_for(item, own_size, valid, for_images=False)):
            for_clips[size._replace(frames=None)].update([size.frames] if size.frames else usual)
        for_images = (size for item in size_items for size in sizes_for(item, own_size, valid, for_images=True))
        self.lengths: dict[str, dict[Size, list[int]]] = {
            "image": {size._replace(frames=None): [1] for size in sorted(for_images, key=lambda size: size[:2])},
            "video": {size: sorted(for_clips[size]) for size in sorted(for_clips, key=lambda size: size[:2])},
        }

    def place(self, entry: Entry) -> Bucket | None:
        """None for a clip that is shorter than all buckets of its shape."""
        length = 1 if entry.kind == "image" else resampled_length(entry, self.fps)
        return _place(self, entry.kind, Size(entry.width, entry.height), length)

    def bucket(self, entry: Entry) -> Bucket:
        """Of a file that has one."""
        bucket = self.place(entry)
        assert bucket is not None
        return bucket

    def sift(self, index: FolderIndex) -> FolderIndex:
        """With the clips that have no bucket among the skipped files."""
        lengths, short = self.lengths["video"], {}
        for entry in (entry for entry in index.usable if self.place(entry) is None):
            needed = min(lengths[size][0] for size in _shaped_like(Size(entry.width, entry.height), list(lengths)))
            short[entry.path] = too_short(entry, needed, self.fps, "list a shorter length for its shape")
        usable = [entry for entry in index.usable if entry.path not in short]
        return replace(index, usable=usable, skipped=sorted([*index.skipped, *short.values()]))


def _shaped_like(file: Size, sizes: Sequence[Size]) -> list[Size]:
    best = min(sizes, key=lambda size: apart(size.ratio, file.ratio))
    return [size for size in sizes if apart(size.ratio, best.ratio) <= _SAME_SHAPE]


@functools.lru_cache(maxsize=1 << 16)
def _place(table: BucketTable, kind: str, file: Size, length: int) -> Bucket | None:
    """The nearest shape, in the largest size that does not enlarge the file, at the longest length that it has."""
    lengths = table.lengths[kind]
    sizes = [size for size in _shaped_like(file, list(lengths)) if lengths[size][0] <= length]
    if not sizes:
        return None
    within = [size.area for size in sizes if size.width <= file.width and size.height <= file.height]
    area = max(within, default=min(size.area for size in sizes))
    size = min(
        (size for size in sizes if apart(size.area, area) <= _SAME_AREA),
        key=lambda size: (apart(size.ratio, file.ratio), apart(size.area, area)),
    )
    return Bucket(size.width, size.height, max(frames for frames in lengths[size] if frames <= length))
