import hashlib
import os
from fractions import Fraction
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from lightning_cosmos import contracts, internals, storage
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.batches import BatchLoader, FixedBatches, TrainingBatches
from lightning_cosmos.data.cache import LatentCache
from lightning_cosmos.data.folders.index import Entry, scan
from lightning_cosmos.data.folders.samples import ClipSettings, FileSamples, SampleSource
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.data.stream import KINDS, Cursor, Draw, Request, Stream
from lightning_cosmos.data.workers import shield_worker
from lightning_cosmos.errors import InputError, RunError, log, printable, require


class FolderDataModule(LightningDataModule):
    """A folder of clips, images and captions, as an endless stream that resumes exactly on any number of ranks.

    Args:
        root: The folder: a path or URL.
        num_frames: Frames of a clip.
        height: Pictures are scaled to cover this size, keeping their aspect, and cropped at the centre.
        width: See `height`.
        batch_size: Samples of one micro-batch on one rank.
        image_fraction: The share of optimizer steps that train on images. By default their share of the files.
        fps: Resample clips to this rate. By default frames are taken as they come.
        clip_stride: Clips start at multiples of this many frames. By default 1, or with a cache `num_frames`.
        val_fraction: The share of files held out. If that is none, validation uses training files.
        max_val_files: The most to hold out, of images and of clips.
        cache: Train from the latents and text embeddings that `cosmos prepare` put in this folder.
        text_length: Precomputed embeddings are padded or cut to this many tokens.
        num_workers: Loader processes on each rank.
        frame_cache_mb: Memory that each of them may use to keep decoded frames.
        max_failed_fraction: The run stops when more than this share of the files, and more than one, fail in training.
        seed: Seed of the order and of all noise. By default that of `seed_everything`, or 0.
        demo_files: With no `root`, write and use a world of moving shapes with this many files.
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
    ) -> None:
        super().__init__()
        stride = (num_frames if cache else 1) if clip_stride is None else clip_stride
        sizes = {"num_frames": num_frames, "height": height, "width": width, "batch_size": batch_size}
        for name, value in {**sizes, "clip_stride": stride, "text_length": text_length}.items():
            require(value >= 1, f"data.{name} is {value}; use 1 or more.")
        require(0 <= (image_fraction or 0) <= 1, f"data.image_fraction is {image_fraction}; use a share from 0 to 1.")
        require(0 <= val_fraction < 1, f"data.val_fraction is {val_fraction}; use a share of at least 0, below 1.")
        require(min(num_workers, max_val_files) >= 0, "data.num_workers and data.max_val_files cannot be negative.")
        self.root = None if root is None else os.fspath(root)
        self.settings = ClipSettings(num_frames, height, width, fps, stride)
        self.batch_size = batch_size
        self.image_fraction = image_fraction
        self.val_fraction = val_fraction
        self.max_val_files = max_val_files
        self.cache = cache
        self.text_length = text_length
        self.num_workers = num_workers
        self.frame_cache_mb = frame_cache_mb
        self.max_failed_fraction = max_failed_fraction
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.demo_files = demo_files
        self._stream: Stream | None = None
        self._loaded: dict[str, Any] | None = None
        self._failed: set[str] = set()
        self._source: SampleSource | None = None

    @property
    def clip_size(self) -> tuple[int, int, int]:
        """Frames, height and width of the largest samples."""
        has_clips = self._source is None or self.train_entries["video"]
        return self.settings.num_frames if has_clips else 1, self.settings.height, self.settings.width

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

    def _say(self, message: str, warn: bool = False) -> None:
        if self.trainer is None or self.trainer.is_global_zero:
            (log.warning if warn else log.info)(message)

    def prepare_data(self) -> None:
        folder = self.footage()
        if folder and self.root is None:
            write_world(folder, self.demo_files, self.settings.num_frames)
        if folder and self.trainer and self.trainer.world_size > 1:
            try:  # once a machine, after which its other ranks find the index cached
                scan(folder)
            except InputError:  # `setup` raises it on every rank
                return

    def index(self, folder: str) -> list[Entry]:
        """The usable files, with a word on the others."""
        found = scan(folder, num_frames=self.settings.num_frames, fps=self.settings.fps)
        reasons = [f"{printable(path)}: {reason}" for path, reason in found.skipped[:5]]
        require(found.usable, f"No file in {folder} can be used; the first is {next(iter(reasons), '')}.")
        if more := len(found.skipped) - len(reasons):
            reasons.append(f"{more} more; `cosmos check {folder} --frames {self.settings.num_frames}` lists them")
        for reason in reasons:
            self._say(f"skipping {reason}", warn=True)
        return found.usable

    def latent_cache(self, module: Any) -> LatentCache:
        require(hasattr(module, "tokenizer"), "data.cache needs a model with a tokenizer, such as DiffusionModule.")
        text = module.text_encoder and module.text_encoder.fingerprint()
        return LatentCache(str(self.cache), self.settings, module.tokenizer.fingerprint(), text)

    def setup(self, stage: str | None = None) -> None:
        module, folder = self.trainer.lightning_module if self.trainer else None, self.footage()
        require(folder is not None or self.cache, "There is no data. Give a folder of clips or images: --data.root DIR")
        if self.root is None and self.demo_files and self.trainer is None:
            self.prepare_data()
        encoder = getattr(module, "text_encoder", None)
        if self.cache:
            cache = self._source = self.latent_cache(module)
            listed = cache.read_manifest()
            entries = cache.usable(listed if folder is None else self.index(folder))
            require(entries, f"The cache {self.cache} holds no clip of this length. Run `cosmos prepare` again.")
        else:
            entries = self.index(str(folder))
            bare = [entry.path for entry in entries if entry.embedding is None]
            if 0 < len(bare) < len(entries):
                problem = f"{len(bare)} files, such as {printable(bare[0])}, have no precomputed text embedding"
                require(encoder, f"{problem}. Add theirs, or set a text encoder.")
                self._say(f"{problem}, so all captions go through the text encoder.", warn=True)
            self._source = FileSamples(
                storage.normalize(str(folder)), self.settings, self.frame_cache_mb << 20, not bare
            )
        encoded = encoder is not None and not all(entry.embedding for entry in entries)
        self._text_length = encoder.max_length if encoder is not None and encoded else self.text_length
        self._split(entries)

    def _split(self, entries: list[Entry]) -> None:
        self.train_entries: dict[str, list[Entry]] = {}
        self.val_entries: dict[str, list[Entry]] = {}
        for kind in KINDS:  # by a hash of the name, so that neither the seed nor a few new files reshuffle the split
            ranked = sorted((entry for entry in entries if entry.kind == kind), key=lambda e: derive_seed(e.path))
            held = min(int(len(ranked) * self.val_fraction), self.max_val_files)
            self.val_entries[kind], self.train_entries[kind] = ranked[:held], ranked[held:]
        counts = [len(self.train_entries[kind]) for kind in KINDS]
        held = sum(map(len, self.val_entries.values()))
        validation = f"{held} held out for validation" if held else "none held out, so validation uses training files"
        images, clips = (f"{n} {noun}{'s' * (n != 1)}" for n, noun in zip(counts, ("image", "clip"), strict=True))
        self._say(f"Data: {clips} and {images} to train on; {validation}")
        if bare := sum(not entry.caption and not entry.embedding for entry in entries):
            self._say(f"No caption for {bare} of {len(entries)}; those train with empty text")
        if not held:
            self.val_entries = {kind: self.train_entries[kind][: self.max_val_files] for kind in KINDS}
        content = "\n".join(
            f"{entry.path}\0{entry.digest}\0{entry.caption}" for kind in KINDS for entry in self.train_entries[kind]
        )
        self._contents = {"files": sum(counts), "digest": hashlib.sha256(content.encode(errors="replace")).hexdigest()}

    def _batches(self, entries: dict[str, list[Entry]]) -> BatchLoader:
        assert self._source is not None
        return BatchLoader(self._source, entries, self.settings, self._text_length)

    def _loader(self, dataset: Any, workers: int, **options: Any) -> DataLoader:
        pin = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            pin_memory=pin,
            worker_init_fn=shield_worker,
            generator=torch.Generator(),  # so that starting a loader does not move the global generator
            **options,
        )

    def train_dataloader(self) -> DataLoader:
        require(self._source, "Call setup() first; a Trainer does it for you.")
        trainer, sizes = self.trainer, {kind: len(self.train_entries[kind]) for kind in KINDS}
        fraction = Fraction(sizes["image"], sum(sizes.values()))
        if self.image_fraction is not None and all(sizes.values()):
            fraction = Fraction(self.image_fraction).limit_denominator(1_000_000)
        layout = (trainer.accumulate_grad_batches, trainer.world_size) if trainer else (1, 1)
        step = trainer.global_step if trainer else 0
        if self._loaded is not None:
            start = Cursor(*self._loaded["cursor"])
            if self._loaded["contents"] != self._contents:
                change = f"{self._loaded['contents']['files']} training files then, {self._contents['files']} now"
                self._say(f"the data set has changed since the checkpoint ({change}); its order may differ.", warn=True)
        else:  # a new run, or a second `fit` of the same trainer
            earlier = self._stream if step else None
            start = (earlier or Stream(self.seed, sizes, fraction, self.batch_size, *layout)).cursor(step)
        self._loaded, self._failed = None, set()
        self._stream = Stream(self.seed, sizes, fraction, self.batch_size, *layout, start)
        if trainer:
            unlimited = trainer.limit_train_batches == 1.0 and isinstance(trainer.limit_train_batches, float)
            require(
                unlimited or trainer.fast_dev_run,  # type: ignore[attr-defined]
                "limit_train_batches and overfit_batches cannot end an endless stream. Use max_steps or max_epochs.",
            )
            internals.continue_endless_epoch(trainer)
            if trainer.max_epochs is not None and trainer.max_epochs >= 0:
                internals.stop_at_step(trainer, self._stream.steps_for(trainer.max_epochs))
        batches = TrainingBatches(
            self._batches(self.train_entries), self._stream, trainer.global_rank if trainer else 0
        )
        return self._loader(batches, self.num_workers)

    def _val_requests(self, kind: str, batch_size: int) -> list[Request]:
        draws = [Draw(n, derive_seed(self.seed, "val", entry.path)) for n, entry in enumerate(self.val_entries[kind])]
        return [Request(kind, draws[start : start + batch_size]) for start in range(0, len(draws), batch_size)]

    def val_dataloader(self) -> DataLoader:
        ranks, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        requests = [request for kind in reversed(KINDS) for request in self._val_requests(kind, self.batch_size)]
        if requests:  # a sharded model needs every rank in every forward pass
            requests += [requests[-1]._replace(is_filler=True)] * (-len(requests) % ranks)
        batches = FixedBatches(self._batches(self.val_entries), requests)
        sampler: Any = DistributedSampler(batches, ranks, rank, shuffle=False)
        return self._loader(batches, min(self.num_workers, len(sampler)), sampler=sampler)

    def preview_batch(self, count: int) -> dict[str, Any]:
        """The same few samples every time, clips if there are any."""
        kind = "video" if self.train_entries["video"] else "image"
        entries = [*self.val_entries[kind], *self.train_entries[kind][:count]][:count]
        return self._batches({kind: entries}).load(Request(kind, [Draw(n, n) for n in range(len(entries))]))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self._stream and self.trainer and self.trainer.training:
            internals.set_epoch(self.trainer, self._stream.epoch(self.trainer.global_step + 1))
        for path, reason in batch.get(contracts.REPLACED, ()):
            if path not in self._failed:
                self._failed.add(path)
                log.warning(f"{printable(path)} failed, and another file takes its place: {reason}")
        if len(self._failed) > max(1, self.max_failed_fraction * self._contents["files"]):  # type: ignore[operator]
            raise RunError(
                f"{len(self._failed)} of {self._contents['files']} files have failed, more than "
                f"data.max_failed_fraction ({self.max_failed_fraction}) allows. Check the disk or store, and the files."
            )
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._stream is None or self.trainer is None:
            return {}
        return {
            "cursor": list(self._stream.cursor(self.trainer.global_step)),
            "contents": self._contents,
            "clip_size": list(self.clip_size),
            "text_length": self._text_length,
            "fps": self.settings.fps or next((entry.fps for entry in self.train_entries["video"]), None),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._loaded = state_dict
