"""The sizes and lengths that `data.buckets` and `data.bucket_frames` stand for."""

import bisect
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from lightning_cosmos.errors import InputError, printable, require

AUTO = "auto"
MAX_LISTED = 256
ValidSizes = tuple[range, range, range]  # the frames, heights and widths that a model takes
RELEASED_MODELS: ValidSizes = range(1, 510, 4), range(16, 1921, 16), range(16, 1921, 16)

# NVIDIA's 1:1, 4:3 and 16:9 sizes as (width, height). The upright ones are their transposes.
_TABLES = {
    "256": ((256, 256), (320, 256), (320, 192)),
    "480": ((480, 480), (640, 480), (768, 432)),
    "480p": ((640, 640), (640, 480), (832, 480)),
    "512": ((512, 512), (640, 512), (640, 384)),
    "720": ((960, 960), (960, 704), (1280, 704)),
    "720p": ((960, 960), (960, 720), (1280, 720)),
    "1024": ((1024, 1024), (1280, 1024), (1280, 768)),
    "1080": ((1024, 1024), (1440, 1056), (1920, 1056)),
    "cosmos3-256": ((256, 256), (320, 256), (320, 192)),
    "cosmos3-480": ((640, 640), (736, 544), (832, 480)),
    "cosmos3-720": ((960, 960), (1104, 832), (1280, 720)),
}
_IMAGE_TABLES = _TABLES | {"1024": ((1024, 1024), (1168, 880), (1360, 768))}
_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)
_SAME_RATIO = 1.05  # the config's own shape stands in for one of those that is this close
_SHAPE_OVER_AREA = 3  # in rounding: a wrong shape crops every file, and a smaller area only scales it


class Size(NamedTuple):
    width: int
    height: int
    frames: int | None = None  # None leaves the lengths to `bucket_frames`

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def ratio(self) -> float:
        return self.width / self.height


def apart(first: float, second: float) -> float:
    """The factor between two ratios or areas, 1 or more."""
    return max(first / second, second / first)


def spelled(text: object) -> str:
    """`832 × 480` and `832X480` as `832x480`."""
    return re.sub(r"\s*[x×*]\s*", "x", str(text).strip().lower())


def items_of(option: str, value: object) -> list[str]:
    """A list, one value, or text with commas."""
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else str(value).split(",")
    require(0 < len(items) <= MAX_LISTED, f"{option} has {len(items)} entries; give 1 to {MAX_LISTED}, or null.")
    return [spelled(item) for item in items]


def sizes_for(item: str, own: Size, valid: ValidSizes, for_images: bool) -> list[Size]:
    if item == AUTO:
        return _derived(own, valid)
    if table := (_IMAGE_TABLES if for_images else _TABLES).get(item):
        return [Size(*sides) for size in table for sides in (size, size[::-1])]
    if match := re.fullmatch(r"([1-9]\d{0,4})x([1-9]\d{0,4})(?:x([1-9]\d{0,4}))?", item):
        return [Size(*(int(number) for number in match.groups() if number))]
    raise InputError(
        f"data.buckets has '{printable(item[:40])}'. Use auto, a size such as 832x480 (width first) or 832x480x49 "
        f"(with its frames), or one of NVIDIA's tables: {', '.join(_TABLES)}."
    )


def lengths_for(items: Sequence[str], longest: int, valid: ValidSizes) -> list[int]:
    if list(items) == [AUTO]:
        return [*(frames for frames in valid[0][1:longest] if frames < longest), longest]
    for item in items:
        problem = f"data.bucket_frames has '{printable(item[:40])}'"
        require(re.fullmatch(r"[1-9]\d{0,4}", item), f"{problem}. Use auto, or frame counts such as [17, 49, 93].")
    return sorted(set(map(int, items)))


def _derived(own: Size, valid: ValidSizes) -> list[Size]:
    widest = apart(own.width, own.height)
    ratios = [widest, *(ratio for ratio in _RATIOS if apart(ratio, widest) > _SAME_RATIO)]
    found = (_nearest(turned, own.area, valid) for ratio in ratios for turned in (ratio, 1 / ratio))
    return [own, *filter(None, found)]


def _nearest(ratio: float, area: int, valid: ValidSizes) -> Size | None:
    """No larger than `area`, so that what fits in memory at the config's size fits at this one."""

    def around(sides: range, side: float) -> range:
        place = bisect.bisect(sides, side)
        return sides[max(place - 3, 0) : place + 2]

    def error(size: Size) -> float:
        return apart(size.ratio, ratio) ** _SHAPE_OVER_AREA * area / size.area

    widths, heights = around(valid[2], math.sqrt(area * ratio)), around(valid[1], math.sqrt(area / ratio))
    return min((Size(w, h) for w in widths for h in heights if w * h <= area), key=error, default=None)
