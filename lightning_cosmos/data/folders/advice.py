"""What `cosmos check` and `cosmos fit` both say about a folder."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from lightning_cosmos.data.folders.buckets import BucketTable, cropped
from lightning_cosmos.data.folders.index import Entry, FolderIndex
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.errors import listed, printable

_LARGE_CROP = 0.35  # of a picture's area; 3:2 in a square loses just under this
_MANY = 0.1  # of the files
_MANY_BUCKETS = 16
_SAME_RATE = 1.1  # 23.976, 24 and 25 fps move alike


def by_remedy(files: Iterable[Skipped]) -> list[list[Skipped]]:
    """Files with the same kind of problem, so that a common one does not hide a rare one."""
    groups = defaultdict(list)
    for file in files:
        groups[file.reason.rpartition("; ")[2]].append(file)
    return list(groups.values())


def caption_sources(index: FolderIndex) -> str:
    return printable(listed([f"{count:,} from {source}" for source, count in Counter(index.sources).most_common()]))


def warnings_about(
    index: FolderIndex, size: tuple[int, int] | BucketTable | None, fps: float | None, reads_fps: bool = False
) -> list[str]:
    """`size` is the height and width that training crops to, or its buckets; `fps` the rate that it resamples to.

    A model that `reads_fps` is told each clip's rate, so they may differ.
    """
    lines = []
    for verb, files in ((" is not read", index.unread), ("", index.notes)):
        for (path, reason), *others in by_remedy(files):
            likewise = f". Likewise {listed([other.path for other in others], 4)}" if others else ""
            lines.append(f"{path}{verb}: {reason}{likewise}")
    bare = [entry.path for entry in index.usable if not entry.caption and not entry.embedding]
    if 2 * len(bare) > len(index.usable):
        lines.append(
            f"No caption for {len(bare):,} of {len(index.usable):,} files ({listed(bare, 3)}); those train with empty "
            "text. Put each caption in a .txt file with its clip's name, or give --data.caption_file"
        )
    clips = [entry for entry in index.usable if entry.kind == "video" and entry.fps]
    if isinstance(size, BucketTable):
        lines += _about_buckets(index.usable, size)
    elif size:
        lines.append(_about_crops(index.usable, *size))
    if fps is not None or not reads_fps:
        lines.append(_about_rates(clips, fps))
    return [printable(line) for line in lines if line]


def _about_crops(entries: Sequence[Entry], height: int, width: int) -> str:
    def lost(entry: Entry) -> float:
        return cropped(entry, width, height)

    cut = [entry for entry in entries if lost(entry) > _LARGE_CROP]
    if not cut or len(cut) < _MANY * len(entries):
        return ""
    worst = max(cut, key=lost)
    return (
        f"the crop to {width}x{height} cuts over {_LARGE_CROP:.0%} from {len(cut):,} of {len(entries):,} files: "
        f"{worst.path} is {worst.width}x{worst.height} and loses {lost(worst):.0%}. Set --data.width and --data.height "
        "nearer to their shape, or add --config buckets"
    )


def _about_buckets(entries: Sequence[Entry], table: BucketTable) -> list[str]:
    lines, lost = [], {entry: cropped(entry, *table.bucket(entry)[:2]) for entry in entries}
    if cut := [entry for entry in entries if lost[entry] > _LARGE_CROP]:
        worst = max(cut, key=lost.__getitem__)
        lines.append(
            f"the nearest bucket cuts over {_LARGE_CROP:.0%} from {len(cut):,} of {len(entries):,} files: {worst.path} "
            f"is {worst.width}x{worst.height} and loses {lost[worst]:.0%}. Add a size of its shape to --data.buckets"
        )
    if (count := len(set(map(table.bucket, entries)))) > _MANY_BUCKETS:
        lines.append(
            f"the files fill {count} buckets, and --model.compile compiles the model for each. For fewer, list a few "
            "lengths in --data.bucket_frames or a few sizes in --data.buckets"
        )
    return lines


def _about_rates(clips: Sequence[Entry], fps: float | None) -> str:
    if not clips:
        return ""
    slowest, fastest = min(clips, key=lambda clip: clip.fps), max(clips, key=lambda clip: clip.fps)
    if fps is None and fastest.fps > _SAME_RATE * slowest.fps:
        rates = Counter(f"{clip.fps:.3g}" for clip in clips).most_common()
        return (
            f"the clips have different frame rates ({listed([f'{count:,} at {rate} fps' for rate, count in rates])}), "
            f"so a frame of {slowest.path} lasts {fastest.fps / slowest.fps:.2g} times as long as one of "
            f"{fastest.path}. Set --data.fps to resample them"
        )
    if fps is not None and (slow := sum(_SAME_RATE * clip.fps < fps for clip in clips)):
        return (
            f"{slow:,} of {len(clips):,} clips are slower than --data.fps {fps:g}, so their frames repeat: "
            f"{slowest.path} has {slowest.fps:.3g} fps"
        )
    return ""
