"""A folder's shapes, batch sizes and shares, as `fit`, `prepare` and `check` all see them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from lightning_cosmos.contracts import LimitsSizes
from lightning_cosmos.data.folders.bucket_sizes import RELEASED_MODELS
from lightning_cosmos.data.folders.buckets import Bucket, BucketTable
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.mixing import BatchSizes, FolderWeights, step_shares, well_spread
from lightning_cosmos.data.folders.samples import ClipSettings
from lightning_cosmos.errors import InputError


class BucketPlan:
    """Without `sizes` and `lengths`, the stream's buckets are `image` and `video`, both of the config's own size."""

    def __init__(
        self, settings: ClipSettings, sizes: object, lengths: object, batch_sizes: BatchSizes, weights: FolderWeights
    ) -> None:
        self.settings, self.weights = settings, weights
        self.reads_fps = False  # the model is told each clip's frame rate
        self.has_table = sizes is not None or lengths is not None
        self._choices, self._batch_sizes, self._valid = (sizes, lengths), batch_sizes, RELEASED_MODELS
        self._own = Bucket(settings.width, settings.height, settings.num_frames)
        self._make_table()

    def _make_table(self) -> None:
        if self.has_table:
            table = BucketTable(*self._choices, self._own, self.settings.fps, self._valid)
            self.settings = replace(self.settings, buckets=table)

    def adapt_to(self, module: object) -> None:
        """Derive the buckets from the sizes that this model takes. Until then they are the released models'."""
        if module is not None:
            self.reads_fps = getattr(getattr(module, "net", None), "reads_fps", False)
        if isinstance(module, LimitsSizes) and module.valid_sizes() != self._valid:
            self._valid = module.valid_sizes()
            self._make_table()

    def check_sizes(self, module: object, entries: Sequence[Entry]) -> None:
        """Refuse now what the model would refuse at the first step that reads it."""
        if not isinstance(module, LimitsSizes):
            return
        for bucket in sorted(set(map(self.settings.bucket, entries)), reverse=True):
            try:
                module.check_size(bucket.frames, bucket.height, bucket.width)
            except InputError as error:
                raise InputError(f"The bucket {bucket.name}: {error}" if self.has_table else str(error)) from None

    def check_mix(self, entries: Sequence[Entry]) -> list[str]:
        """Refuse a weight for a folder that is not there, and return warnings about batch sizes that are not used."""
        self.weights.require_found(entries)
        return self._batch_sizes.warnings(map(self.settings.bucket, entries))

    def batch_size(self, name: str, usual: int) -> int:
        own = self._own._replace(frames=1) if name == "image" else self._own
        return self._batch_sizes.of(Bucket.named(name) if self.has_table else own, usual, self._own, self._valid[0])

    def shares(
        self, weights: Mapping[str, Fraction | int], usual_batch: int, image_fraction: float | None
    ) -> dict[str, Fraction]:
        """Of the steps, for buckets whose files weigh so much in all. A larger batch needs fewer steps."""
        steps = {name: Fraction(weight, self.batch_size(name, usual_batch)) for name, weight in weights.items()}
        if not self.has_table:
            return step_shares(steps, {"image"}, image_fraction)
        of_images = {name for name in steps if Bucket.named(name).frames == 1}
        return well_spread(step_shares(steps, of_images, image_fraction))

    def typical(self, members: Mapping[str, Sequence[Entry]]) -> list[Bucket]:
        """Each size at its longest length, those most often drawn first. Images count only if there is no clip."""
        weights = {Bucket.named(name): self.weights.total(each) for name, each in members.items() if self.has_table}
        used = sorted(bucket for bucket in weights if weights[bucket])
        buckets = [bucket for bucket in used if bucket.frames > 1] or used
        drawn: dict[tuple[int, int], Fraction] = defaultdict(Fraction)
        for bucket in buckets:
            drawn[bucket[:2]] += weights[bucket]
        longest = {bucket[:2]: bucket for bucket in buckets}
        return [longest[size] for size in sorted(longest, key=lambda size: (-drawn[size], size != self._own[:2]))]
