"""Who lands in which bucket, and what that costs, for `cosmos check`."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from lightning_cosmos.data.folders.buckets import Bucket, cropped
from lightning_cosmos.data.folders.index import Entry

if TYPE_CHECKING:  # it needs torch
    from lightning_cosmos.data.folders.plan import BucketPlan


class Landing(NamedTuple):
    bucket: str
    cropped: float  # the share of the picture
    weight: float


class BucketRow(NamedTuple):
    name: str
    width: int
    height: int
    frames: int
    files: int
    enlarged: int  # files that are smaller than the bucket
    batch_size: int
    share: float  # of the steps, if no file were held out
    mean_cropped: float
    most_cropped: float


class BucketReport(NamedTuple):
    files: dict[str, Landing] = {}  # by path
    rows: Sequence[BucketRow] = ()


def report_buckets(
    plan: "BucketPlan", entries: Sequence[Entry], batch_size: int, image_fraction: float | None
) -> BucketReport:
    members: dict[Bucket, list[Entry]] = defaultdict(list)
    for entry in entries:
        members[plan.settings.bucket(entry)].append(entry)
    shares = plan.shares({b.name: plan.weights.total(each) for b, each in members.items()}, batch_size, image_fraction)
    files, rows = {}, []
    for bucket in sorted(members, key=lambda bucket: (bucket.height / bucket.width, bucket)):
        name, crops = bucket.name, [cropped(entry, bucket.width, bucket.height) for entry in members[bucket]]
        for entry, crop in zip(members[bucket], crops, strict=True):
            files[entry.path] = Landing(name, crop, float(plan.weights.of(entry)))
        enlarged = sum(entry.width < bucket.width or entry.height < bucket.height for entry in members[bucket])
        mix = plan.batch_size(name, batch_size), float(shares[name])
        rows.append(BucketRow(name, *bucket, len(crops), enlarged, *mix, fmean(crops), max(crops)))
    return BucketReport(files, rows)
