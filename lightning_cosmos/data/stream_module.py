import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from lightning_cosmos import contracts, internals
from lightning_cosmos.contracts import data_rank, derive_seed
from lightning_cosmos.data import large_text, split
from lightning_cosmos.data.batches import BatchLoader, TrainingBatches
from lightning_cosmos.data.look_ahead import LookAheadLoader
from lightning_cosmos.data.source import SampleSource
from lightning_cosmos.data.stream import Cursor, Draw, Part, Request, Stream, tabled_order
from lightning_cosmos.data.workers import shield_worker
from lightning_cosmos.errors import InputError, RunError, log, printable, require


class StreamDataModule(LightningDataModule):
    """Any `SampleSource` as an endless stream that resumes exactly, on any number of ranks.

    Args:
        source: The samples. A subclass may define `open_source` instead.
        batch_size: Samples of one micro-batch on one rank.
        val_fraction: The share of samples that a new run holds out. If that is none, validation uses training samples.
        max_val_files: The most to hold out of each bucket.
        num_workers: Loader processes on each rank.
        max_failed_fraction: The run stops when more than this share of the samples, and more than one, fail.
        seed: Seed of the order and of all noise. By default that of `seed_everything`, or 0.
        val_seed: Seed of validation: which samples a new run holds out, and their windows and noise. By default the
            windows and the noise follow `seed`, so runs with different seeds cannot be compared.
    """

    _buckets: tuple[str, ...] = ()  # that are listed even when they are empty
    _order = staticmethod(tabled_order)
    _noun = "files"

    def __init__(
        self,
        source: SampleSource | None = None,
        *,
        batch_size: int = 1,
        val_fraction: float = 0.05,
        max_val_files: int = 64,
        num_workers: int = 0,
        max_failed_fraction: float = 0.1,
        seed: int | None = None,
        val_seed: int | None = None,
    ) -> None:
        super().__init__()
        require(batch_size >= 1, f"data.batch_size is {batch_size}; use 1 or more.")
        require(0 <= val_fraction < 1, f"data.val_fraction is {val_fraction}; use a share of at least 0, below 1.")
        require(min(num_workers, max_val_files) >= 0, "data.num_workers and data.max_val_files cannot be negative.")
        self._source = source
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.max_val_files = max_val_files
        self.num_workers = num_workers
        self.max_failed_fraction = max_failed_fraction
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.val_seed = val_seed
        self._val_source: SampleSource | None = None
        self.train_entries: dict[str, list[Any]] = {}  # the samples of each bucket
        self.val_entries: dict[str, list[Any]] = {}
        self.held_out: split.HeldOut = {}  # by name, with those that are gone for now
        self._stream: Stream | None = None
        self._loaded: dict[str, Any] | None = None
        self._failed: set[str] = set()

    def open_source(self) -> SampleSource:
        """Called by `setup`, on every rank."""
        if not self._source:
            raise InputError("There are no samples. Give the data module a SampleSource that has some.")
        return self._source

    def open_val_source(self) -> SampleSource | None:
        """Samples for validation alone, if there are any. Nothing is then held out. Called after `open_source`."""
        return None

    def bucket_shares(self, sizes: dict[str, int]) -> dict[str, Fraction]:
        """Each bucket's share of the optimizer steps. By default its share of the training samples."""
        return {bucket: Fraction(size, sum(sizes.values())) for bucket, size in sizes.items()}

    def bucket_batch_size(self, bucket: str) -> int:
        """Samples of one micro-batch of this bucket, on one rank. By default `batch_size`."""
        return self.batch_size

    def _parts(self, samples: Sequence[Any]) -> list[Part]:
        """Of a bucket's training samples, if they are not all drawn equally often."""
        return []

    def _spares(self, buckets: dict[str, list[Any]]) -> dict[str, int]:
        """See `BatchLoader`."""
        return {}

    def _split_groups(self, source: SampleSource) -> split.Buckets:
        """What `val_fraction` and `max_val_files` count in."""
        return self._members

    def samples_of(self, entries: list[Any], training: bool) -> Sequence[Any]:
        """What `load` takes, for one bucket. Override it where an entry that is held out whole has many samples."""
        return entries

    def choose_held_out(self, source: SampleSource) -> split.HeldOut:
        return split.choose(source, self._split_groups(source), self.val_fraction, self.max_val_files, self.val_seed)

    @functools.cached_property
    def clip_size(self) -> tuple[int, ...] | None:
        """Frames, height and width of the last bucket's samples, if they are pixels: what `generate` defaults to."""
        batch = self.preview_batch(1)
        pixels = batch.get(contracts.VIDEO, batch.get(contracts.IMAGES))
        return (1, *pixels.shape[2:])[-3:] if pixels is not None and pixels.dtype == torch.uint8 else None

    def setup(self, stage: str | None = None) -> None:
        source = self._source = self.open_source()
        self._members, self._val_source = split.by_bucket(source, self._buckets), self.open_val_source()
        if self._stream and self.trainer and self.trainer.global_step:  # the same run goes on in this process
            self._hold_out(split.follow(source, self.held_out))
        else:
            self._chosen_by = [self.val_fraction, self.max_val_files]
            self._hold_out({} if self._val_source else self.choose_held_out(source))
        self._say(f"Data: {self._split_summary()}")

    def _hold_out(self, held: split.HeldOut) -> None:
        source, members = self._source, self._members
        assert source is not None
        self.held_out = held
        self.train_entries = {b: [i for i in members[b] if source.name(i) not in held] for b in members}
        self.val_entries = {b: [i for i in members[b] if source.name(i) in held] for b in members}
        self._held_count = sum(map(len, self.val_entries.values()))
        if self._val_source:
            self.val_entries = split.by_bucket(self._val_source, self._buckets)
        elif not self._held_count:
            self.val_entries = {bucket: [] for bucket in members}
            for index in (i for group in self._split_groups(source).values() for i in group[: self.max_val_files]):
                self.val_entries[source.bucket(index)].append(index)
        lines = [f"{source.name(i)}\0{source.version(i)}" for bucket in self.train_entries.values() for i in bucket]
        digest = hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()
        self._contents: dict[str, Any] = {"files": len(lines), "digest": digest}

    def _split_summary(self) -> str:
        count = self._held_count
        unsplit = f"none held out, so validation uses training {self._noun}"
        validation = f"{count} held out for validation" if count else unsplit
        if self._val_source:
            validation = f"{len(self._val_source)} of its own for validation"
        return f"{self._summary()} to train on; {validation}"

    def _summary(self) -> str:
        return f"{self._contents['files']} samples"

    def _say(self, message: str, warn: bool = False) -> None:
        if self.trainer is None or self.trainer.is_global_zero:
            (log.warning if warn else log.info)(message)

    def _batches(self, buckets: dict[str, list[Any]], training: bool = False, apart: bool = False) -> BatchLoader:
        """`apart` says that the entries are those of the validation source, if there is one."""
        if self._source is None or not self.train_entries:
            raise InputError("Call setup() first; a Trainer does it for you.")
        source = self._val_source if apart and self._val_source else self._source
        samples = {bucket: self.samples_of(entries, training) for bucket, entries in buckets.items()}
        return BatchLoader(source, samples, self._spares(buckets))

    def _loader(self, dataset: Any, workers: int, ahead: int = 1, **options: Any) -> DataLoader:
        pin = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        options |= {"pin_memory": pin, "generator": torch.Generator()}  # or a loader's start moves the global generator
        loader = LookAheadLoader(dataset, batch_size=None, num_workers=workers, worker_init_fn=shield_worker, **options)
        loader.depth, loader.inspect = ahead, self._count_failures
        return loader

    def train_dataloader(self) -> DataLoader:
        loader, trainer, (rank, ranks) = self._batches(self.train_entries, True), self.trainer, data_rank(self.trainer)
        sizes = {bucket: len(members) for bucket, members in loader.buckets.items()}
        step, accumulation = (trainer.global_step, trainer.accumulate_grad_batches) if trainer else (0, 1)
        stream = Stream(self.seed, sizes, self.bucket_shares(sizes), self.batch_size, accumulation, ranks)
        parts = {bucket: self._parts(members) for bucket, members in loader.buckets.items()}
        stream = dataclasses.replace(stream, batch_sizes={b: self.bucket_batch_size(b) for b in sizes}, parts=parts)
        if self._loaded is not None:
            buckets, (done, *samples) = self._loaded.get("buckets", ("image", "video")), self._loaded["cursor"]
            start = Cursor(done, dict(zip(buckets, samples, strict=True)))
            if self._loaded["contents"] != self._contents:
                change = f"{self._loaded['contents']['files']} training files then, {self._contents['files']} now"
                self._say(f"the data set has changed since the checkpoint ({change}); its order may differ.", warn=True)
        else:  # a new run, or a second `fit` of the same trainer
            start = (self._stream if step and self._stream else stream).cursor(step)
        self._loaded, self._failed, self._stream = (
            None,
            set(),
            dataclasses.replace(stream, start=start, order=self._order),
        )
        if trainer:
            unlimited = trainer.limit_train_batches == 1.0 and isinstance(trainer.limit_train_batches, float)
            require(
                unlimited or trainer.fast_dev_run,  # type: ignore[attr-defined]
                "limit_train_batches and overfit_batches cannot end an endless stream. Use max_steps or max_epochs.",
            )
            internals.continue_endless_epoch(trainer)
            if trainer.max_epochs is not None and trainer.max_epochs >= 0:
                internals.stop_at_step(trainer, self._stream.steps_for(trainer.max_epochs))
        _ = self.clip_size  # now, because a save that follows the loss of the data cannot read a sample
        batches = TrainingBatches(loader, self._stream, rank)
        return self._loader(batches, self.num_workers, accumulation, collate_fn=large_text.pinned_apart)

    def val_dataloader(self) -> DataLoader:
        loader, requests, (rank, ranks) = self._batches(self.val_entries, apart=True), [], data_rank(self.trainer)
        seed = self.seed if self.val_seed is None else self.val_seed
        for bucket, members in reversed(list(loader.buckets.items())):
            draws = [Draw(n, derive_seed(seed, "val", loader.source.name(i))) for n, i in enumerate(members)]
            size = self.bucket_batch_size(bucket)
            requests += [Request(bucket, draws[n : n + size]) for n in range(0, len(draws), size)]
        if requests:  # a sharded model needs every rank in every forward pass
            requests += [requests[-1]._replace(is_filler=True)] * (-len(requests) % ranks)
        sampler: Any = DistributedSampler(requests, ranks, rank, shuffle=False)  # type: ignore[arg-type]
        return self._loader(requests, min(self.num_workers, len(sampler)), sampler=sampler, collate_fn=loader.load)

    def preview_batch(self, count: int) -> dict[str, Any]:
        """The same few samples every time, of the bucket whose name is last: `video` rather than `image`."""
        return self._preview_of(self._preview_bucket(), count)

    def _preview_bucket(self) -> str:
        return max((name for name, members in self.train_entries.items() if members), default="")

    def _preview_of(self, bucket: str, count: int) -> dict[str, Any]:
        unseen = self.val_entries.get(bucket, [])
        members = unseen if unseen and self._val_source else [*unseen, *self.train_entries.get(bucket, ())]
        loader = self._batches({bucket: members}, apart=bool(unseen))
        return loader.load(Request(bucket, [Draw(n, n) for n in range(min(count, len(loader.buckets[bucket])))]))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self._stream and self.trainer and self.trainer.training:
            internals.set_epoch(self.trainer, self._stream.epoch(self.trainer.global_step + 1))
            batch = large_text.sent_ahead(batch, self.trainer.strategy.root_device)
            encoder = getattr(self.trainer.lightning_module, "text_encoder", None)
            if getattr(encoder, "follows_clips", False) and contracts.FPS in batch:
                # Captions name the rate, and to read it from the GPU the host would wait for the last micro-batch.
                return {**batch, contracts.FPS: batch[contracts.FPS].tolist()}
        return batch

    def _count_failures(self, batch: Any) -> None:
        for path, reason in batch.get(contracts.REPLACED, ()):
            if path not in self._failed:
                self._failed.add(path)
                log.warning(f"{printable(path)} failed, and another file takes its place: {reason}")
        if len(self._failed) > max(1, self.max_failed_fraction * self._contents["files"]):
            raise RunError(
                f"{len(self._failed)} of {self._contents['files']} {self._noun} have failed, more than "
                f"data.max_failed_fraction ({self.max_failed_fraction}) allows. Check the disk or store, and the files."
            )

    def state_dict(self) -> dict[str, Any]:
        if self._stream is None or self.trainer is None:
            return {}
        step, samples = self._stream.cursor(self.trainer.global_step)
        position = {"cursor": [step, *samples.values()], "buckets": list(samples)}
        held = {"held_out": dict(self.held_out), "held_out_by": self._chosen_by}
        return {**position, **held, "contents": self._contents, "clip_size": list(self.clip_size or ())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        resumes = self.trainer is None or self.trainer.state.fn == "fit"
        self._loaded = state_dict if resumes else None
        if not self.train_entries:
            self.setup()
        if "held_out" in state_dict:
            self._keep_held_out(state_dict["held_out"], state_dict["held_out_by"], resumes)
        elif state_dict.get("contents", self._contents) != self._contents:
            problem = "this checkpoint does not list its held-out files, and the files or the split have changed since"
            self._say(f"{problem}. Validation may score files that were trained on.", warn=True)

    def _keep_held_out(self, stored: split.HeldOut, chosen_by: list[Any], resumes: bool) -> None:
        """A run keeps its held-out set for good. An evaluation scores that set, unless it asks for another."""
        assert self._source is not None
        held, before = split.follow(self._source, stored), self._contents
        same_options = chosen_by == [self.val_fraction, self.max_val_files]
        is_known = any(self._source.name(index) in held for index in self._source.indices())
        if resumes and not is_known and self._held_count:
            self._hold_out({**held, **self.held_out})
            problem = f"none of these files was held out before, so {self._held_count} are from now on"
            self._say(f"{problem}. If the run has trained on them, their validation loss is too good.", warn=True)
        elif resumes or (same_options and is_known):
            self._chosen_by = chosen_by
            self._hold_out(held)
            require(self._contents["files"] or not resumes, "Only held-out files are left. Restore the training files.")
            if self._contents != before:
                self._say(f"The run keeps its held-out set: {self._split_summary()}")
            if not same_options:
                self._say("data.val_fraction and data.max_val_files apply to new runs only.", warn=True)
        elif (is_known or not stored) and not self._val_source:
            scored = [self._source.name(index) for bucket in self.val_entries.values() for index in bucket]
            if seen := [printable(name) for name in scored if name not in held]:
                count = f"{len(seen)} of the {len(scored)} files to score, such as {seen[0]}"
                self._say(f"this run did not hold out {count}, so it may have trained on them.", warn=True)
