import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from statistics import median_low
from typing import Any

from lightning_cosmos import contracts, storage
from lightning_cosmos.data import split
from lightning_cosmos.data.folders.advice import by_remedy, caption_sources, warnings_about
from lightning_cosmos.data.folders.cache import LatentCache
from lightning_cosmos.data.folders.index import Entry, FolderIndex, scan
from lightning_cosmos.data.folders.mixing import BatchSizes, FolderWeights
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.data.folders.plan import BucketPlan
from lightning_cosmos.data.folders.samples import ClipSettings, FileSamples, FolderSamples
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.data.source import SampleSource
from lightning_cosmos.data.stream import Part
from lightning_cosmos.data.stream_module import StreamDataModule
from lightning_cosmos.data.text_rows import with_rows
from lightning_cosmos.errors import InputError, listed, printable, require

STANDING_EMBEDDINGS = "standing_embeddings"  # in a preview's batch: (1, tokens, width) by caption


class FolderDataModule(StreamDataModule):
    """A folder of clips, images and captions, as an endless stream that resumes exactly on any number of ranks.

    Args:
        root: The folder: a path or URL.
        num_frames: Frames of a clip.
        height: Pictures are scaled to cover this size, keeping their aspect, and cropped at the centre.
        width: See `height`.
        batch_size: Samples of one micro-batch on one rank.
        image_fraction: The share of optimizer steps that train on images. By default their share of the files.
        fps: Resample clips to this rate. By default frames are taken as they come.
        clip_stride: Clips start at multiples of this many frames. By default 1, or with a cache their length.
        val_fraction: The share of files held out. If that is none, validation uses training files.
        max_val_files: The most to hold out, of images and of clips.
        cache: Train from the latents and text embeddings that `cosmos prepare` put in this folder.
        text_length: Precomputed embeddings are padded or cut to this many tokens.
        num_workers: Loader processes on each rank.
        frame_cache_mb: Memory that each of them may use to keep decoded frames.
        max_failed_fraction: The run stops when more than this share of the files, and more than one, fail in training.
        seed: Seed of the order and of all noise. By default that of `seed_everything`, or 0.
        demo_files: With no `root`, write and use a world of moving shapes with this many files.
        caption_file: Take captions only from this table, or from files of a pattern such as `captions/NAME.json`.
        caption_column: The column or JSON key that holds the caption. By default the first with a usual name.
        file_column: The column that names the clip or image. By default the first with a usual name.
        val_root: A folder to validate on, all of it. Nothing of `root` is then held out.
        val_seed: Seed of validation: which files a new run holds out, and their windows and noise. By default the
            windows and the noise follow `seed`, so runs with different seeds cannot be compared.
        buckets: Sizes, of which each file takes the nearest in shape. `auto` derives them from `height` and `width`.
            Or name NVIDIA's tables (`480`, `720`) or sizes, width first (`832x480`, or `832x480x49` with its frames).
        bucket_frames: Lengths, of which each clip takes the longest that it has. `auto` is every length that the model
            takes, up to `num_frames`.
        bucket_batch_sizes: Other batch sizes for some buckets, such as `{image: 8, x33: 2, 832x480x93: 1}`. `auto`
            multiplies `batch_size` for the buckets that have fewer tokens.
        folder_weights: How often each file of a subfolder is drawn, against 1 for the others: `{mine: 3, stock: 0.5}`.
        live_text: Keep only latents in the cache, and run the text encoder in training. Cosmos 3's text is large.
    """

    def __init__(
        self,
        root: str | os.PathLike | None = None,
        *,
        num_frames: int = 9,
        height: int = 256,
        width: int = 256,
        batch_size: int = 1,
        image_fraction: float | None = None,
        fps: float | None = None,
        clip_stride: int | None = None,
        val_fraction: float = 0.05,
        max_val_files: int = 64,
        cache: str | None = None,
        text_length: int = 512,
        num_workers: int = 0,
        frame_cache_mb: int = 256,
        max_failed_fraction: float = 0.1,
        seed: int | None = None,
        demo_files: int = 0,
        caption_file: str | None = None,
        caption_column: str | None = None,
        file_column: str | None = None,
        val_root: str | os.PathLike | None = None,
        val_seed: int | None = None,
        buckets: list[str | int] | str | int | None = None,
        bucket_frames: list[int] | str | int | None = None,
        bucket_batch_sizes: dict[Any, int] | str | None = None,
        folder_weights: dict[Any, float] | str | None = None,
        live_text: bool = False,
    ) -> None:
        held: dict[str, Any] = {"val_fraction": val_fraction, "max_val_files": max_val_files, "seed": seed}
        held["val_seed"] = val_seed
        super().__init__(
            batch_size=batch_size, num_workers=num_workers, max_failed_fraction=max_failed_fraction, **held
        )
        whole_clip = num_frames if buckets is None and bucket_frames is None else None
        stride = (whole_clip if cache else 1) if clip_stride is None else clip_stride
        sizes = {"num_frames": num_frames, "height": height, "width": width, "clip_stride": stride}
        for name, value in {**sizes, "text_length": text_length}.items():
            require(value is None or value >= 1, f"data.{name} is {value}; use 1 or more.")
        require(0 <= (image_fraction or 0) <= 1, f"data.image_fraction is {image_fraction}; use a share from 0 to 1.")
        self.root = None if root is None else os.fspath(root)
        self.val_root = None if val_root is None else os.fspath(val_root)
        self.image_fraction = image_fraction
        self.cache, self.live_text = cache, live_text
        self.text_length = text_length
        self.frame_cache_mb = frame_cache_mb
        self.demo_files = demo_files
        self.caption_choice = CaptionChoice(caption_file, caption_column, file_column)
        settings = ClipSettings(num_frames, height, width, fps, stride)
        mix = BatchSizes(bucket_batch_sizes), FolderWeights(folder_weights)
        self.plan = BucketPlan(settings, buckets, bucket_frames, *mix)
        self._buckets = () if self.plan.has_table else ("image", "video")

    @property
    def settings(self) -> ClipSettings:
        return self.plan.settings

    @property
    def clip_size(self) -> tuple[int, int, int]:
        """Frames, height and width of the largest samples. With buckets: the commonest size, at its longest length."""
        if shown := self.plan.typical(self.train_entries):
            return shown[0].frames, shown[0].height, shown[0].width
        has_clips = not self.train_entries or self.train_entries.get("video")
        return self.settings.num_frames if has_clips else 1, self.settings.height, self.settings.width

    @property
    def clip_fps(self) -> float | None:
        """The frame rate of the training clips or, if they differ, the median."""
        rates = [entry.fps for each in self.train_entries.values() for entry in each if entry.kind == "video"]
        return self.settings.fps or (median_low(rates) if rates else None)

    def folder(self, run_folder: str | None = None) -> str | None:
        """Where the files are, if anywhere."""
        if self.root is not None or not self.demo_files:
            return self.root
        run_folder = run_folder or (self.trainer.default_root_dir if self.trainer else None)
        home = run_folder if run_folder and storage.is_local(run_folder) else storage.cache_dir("demo")
        return storage.join(home, f"shapes-{self.demo_files}x{self.settings.num_frames}")

    def footage(self) -> str | None:
        """The folder that training reads. With a cache and no root there is none: the cache lists its own files."""
        return None if self.cache and self.root is None else self.folder()

    def prepare_data(self) -> None:
        folder = self.footage()
        if folder and self.root is None:
            write_world(folder, self.demo_files, self.settings.num_frames)
        if self.trainer and self.trainer.world_size > 1:
            for each in filter(None, (folder, self.val_root)):
                with suppress(InputError):  # `setup` raises it on every rank
                    scan(each, choice=self.caption_choice)  # once a machine; its other ranks find the index cached

    def survey(self, folder: str) -> tuple[FolderIndex, list[str]]:
        """What the folder holds for these settings, and the warnings about it."""
        settings, table = self.settings, self.settings.buckets
        found = scan(
            folder, num_frames=1 if table else settings.num_frames, fps=settings.fps, choice=self.caption_choice
        )
        found = table.sift(found) if table else found
        size = table or (settings.height, settings.width)
        return found, warnings_about(found, size, settings.fps, self.plan.reads_fps)

    def index(self, folder: str) -> list[Entry]:
        """The usable files, with a word on the others."""
        found, advice = self.survey(folder)
        groups = by_remedy(found.skipped)
        examples = [group[place] for place in range(5) for group in groups if place < len(group)][: max(len(groups), 5)]
        reasons = [printable(f"{path}: {reason}") for path, reason in examples[:20]]
        require(found.usable, f"No file in {folder} can be used; the first is {next(iter(reasons), '')}.")
        if more := len(found.skipped) - len(reasons):
            reasons.append(f"{more} more; `cosmos check` with the same options lists them")
        for message in [f"skipping {reason}" for reason in reasons] + advice:
            self._say(message, warn=True)
        if found.sources and self.root is not None:
            self._say(f"Captions found: {caption_sources(found)}")
        return found.usable

    def training_index(self, folder: str) -> list[Entry]:
        """Without the validation folder, if that lies inside."""
        entries = self.index(folder)
        if self.val_root is not None and (inner := _path_within(folder, self.val_root)):
            entries = [entry for entry in entries if not entry.path.startswith(inner)]
            require(entries, f"All files of {folder} are in data.val_root. Put the training files beside that folder.")
        return entries

    def latent_cache(self, module: Any) -> LatentCache:
        require(hasattr(module, "tokenizer"), "data.cache needs a model with a tokenizer, such as DiffusionModule.")
        self.plan.adapt_to(module)
        if self.live_text:
            require(module.text_encoder, "data.live_text needs a text encoder. Set one, or leave it out.")
            return LatentCache(str(self.cache), self.settings, module.tokenizer.fingerprint(), None, has_text=False)
        text = module.text_encoder and module.text_encoder.fingerprint()
        worded = module.text_encoder.worded if getattr(module.text_encoder, "follows_clips", False) else None
        return LatentCache(str(self.cache), self.settings, module.tokenizer.fingerprint(), text, worded)

    @property
    def _module(self) -> Any:
        return self.trainer.lightning_module if self.trainer else None

    def open_source(self) -> FolderSamples:
        self.plan.adapt_to(self._module)
        folder = self.footage()
        if folder is None and not self.cache and self.trainer and self.trainer.state.fn != "fit":
            folder = self.val_root  # an evaluation needs no training files
        require(folder is not None or self.cache, "There is no data. Give a folder of clips or images: --data.root DIR")
        if self.root is None and self.demo_files and self.trainer is None:
            self.prepare_data()
        entries = self.latent_cache(self._module).read_manifest() if self.cache else []
        self._samples = self._open(folder, entries if folder is None else self.training_index(folder))
        if self.trainer is None or self.trainer.state.fn == "fit":
            for warning in self.plan.check_mix(self._samples.entries):
                self._say(warning, warn=True)
        return self._samples

    def open_val_source(self) -> FolderSamples | None:
        if self.val_root is not None:
            entries = self.index(self.val_root)
        elif not self.cache or self.root is not None or not (entries := self._samples.files.read_val_list()):
            return None
        trained = {entry.digest for entry in self._samples.entries if self.cache or self.footage()}
        if shared := [entry.path for entry in entries if entry.digest in trained]:
            count = f"{len(shared)} of the {len(entries)} validation files ({printable(listed(shared, 3))})"
            self._say(f"{count} are also training files, so their validation loss is too good.", warn=True)
        bare = next((entry.path for entry in entries if entry.embedding is None), None)
        if bare and self._samples.entries[0].embedding and self._module:
            problem = f"The validation file {printable(bare)} has no precomputed text embedding"
            require(getattr(self._module, "text_encoder", None), f"{problem}. Add it, or set a text encoder.")
        return self._open(self.val_root, entries)

    def _open(self, folder: str | None, entries: list[Entry]) -> FolderSamples:
        encoder = getattr(self._module, "text_encoder", None)
        if self.plan.has_table:  # the module checks `clip_size` itself
            self.plan.check_sizes(self._module, entries)
        files: LatentCache | FileSamples
        if self.cache:
            files = self.latent_cache(self._module)
            entries = files.usable(entries)
            require(entries, f"The cache {self.cache} holds no clip of this length. Run `cosmos prepare` again.")
            if encoder and not self.live_text and encoder.standing_captions():
                encoder.cached = files.embeddings_of
        else:
            bare = [entry.path for entry in entries if entry.embedding is None]
            if 0 < len(bare) < len(entries):
                problem = f"{len(bare)} files, such as {printable(bare[0])}, have no precomputed text embedding"
                require(encoder, f"{problem}. Add theirs, or set a text encoder.")
                self._say(f"{problem}, so all captions go through the text encoder.", warn=True)
            files = FileSamples(storage.normalize(str(folder)), self.settings, self.frame_cache_mb << 20, not bare)
        encoded = encoder is not None and not all(entry.embedding for entry in entries)
        text_length = encoder.max_length if encoder and encoded else self.text_length
        untitled = sum(not entry.caption and not entry.embedding for entry in entries)
        if untitled and (folder is None or 2 * untitled <= len(entries)):  # `index` has warned of more
            self._say(f"No caption for {untitled} of {len(entries)}; those train with empty text")
        varies = encoder and encoded and self.cache and encoder.padded_length(1) != text_length
        place = storage.normalize(str(self.cache or folder))
        return FolderSamples(files, entries, text_length, place, encoder.padded_length if encoder and varies else None)

    def preview_batches(self, count: int) -> list[dict[str, Any]]:
        """So many samples in all, shared among the commonest sizes. The first batch is of `clip_size`."""
        if not (shown := self.plan.typical(self.train_entries)[:count]):
            return [self.preview_batch(count)]
        return [self._preview_of(b.name, len(range(place, count, len(shown)))) for place, b in enumerate(shown)]

    def _preview_bucket(self) -> str:
        shown = self.plan.typical(self.train_entries)
        return shown[0].name if shown else super()._preview_bucket()

    def _preview_of(self, bucket: str, count: int) -> dict[str, Any]:
        """From a cache it brings `standing_embeddings`: those of the module's `standing_captions` that are cached."""
        batch = super()._preview_of(bucket, count)
        if self.cache and not self.live_text and hasattr(self._module, "standing_captions"):
            cached = self._samples.files.embeddings_of(self._module.standing_captions())
            rows = batch[contracts.TEXT_EMBEDDINGS].shape[1]
            batch[STANDING_EMBEDDINGS] = {caption: with_rows(text, rows)[None] for caption, text in cached.items()}
        return batch

    def _summary(self) -> str:
        kinds = Counter(entry.kind for entries in self.train_entries.values() for entry in entries)
        files = f"{_counted(kinds['video'], 'clip')} and {_counted(kinds['image'], 'image')}"
        in_use = sum(map(bool, self.train_entries.values()))
        return f"{files} in {_counted(in_use, 'bucket')}" if self.plan.has_table else files

    def bucket_batch_size(self, bucket: str) -> int:
        return self.plan.batch_size(bucket, self.batch_size)

    def bucket_shares(self, sizes: dict[str, int]) -> dict[str, Fraction]:
        weights = self.plan.weights
        totals = {bucket: weights.total(self.train_entries[bucket]) for bucket in sizes} if weights.chosen else sizes
        return self.plan.shares(totals, self.batch_size, self.image_fraction)

    def samples_of(self, entries: list[Any], training: bool) -> Sequence[Any]:
        return self.plan.weights.in_order(entries) if training else entries

    def _parts(self, samples: Sequence[Any]) -> list[Part]:
        return self.plan.weights.parts(samples)

    def _spares(self, buckets: dict[str, list[Any]]) -> dict[str, int]:
        """A bucket may have a single file, and the run must not end with it."""
        fullest = sorted(buckets, key=lambda bucket: -len(buckets[bucket])) if self.plan.has_table else []
        return {bucket: self.bucket_batch_size(bucket) for bucket in fullest}

    def _split_groups(self, source: SampleSource) -> split.Buckets:
        """Clips and images, so that buckets do not change which files are held out."""
        return split.by_bucket(source, (), lambda entry: entry.kind) if self.plan.has_table else self._members

    def state_dict(self) -> dict[str, Any]:
        if not (state := super().state_dict()):
            return state
        return {**state, "text_length": self._samples.text_length, "fps": self.clip_fps}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _path_within(folder: str, inner: str) -> str | None:
    """The path of `inner` in `folder`, with a closing slash, if it lies inside."""
    for resolve in (str, os.path.realpath):  # as typed, since `inner` may be a link to elsewhere, and as on the disk
        outer, path = (f"{resolve(storage.normalize(each))}/" for each in (folder, inner))
        if path.startswith(outer):
            return path.removeprefix(outer)
    return None
