"""The fewest changes that make a job fit."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lightning_cosmos.runs.dry_run.cards import Card
from lightning_cosmos.runs.dry_run.estimates import memory
from lightning_cosmos.runs.dry_run.job import Job

_MOST_GPUS = 1024
Lever = Callable[[Job], Iterator[Job]]  # each yields its settings, the mildest first


class Remedy(NamedTuple):
    job: Job
    options: str


def remedies(job: Job, card: Card) -> list[Remedy]:
    """One that trains the same on these GPUs. Failing that, one on the fewest more, and one that trains less."""
    if same := _fewest_changes(job, card):
        return [Remedy(same, _options(job, same))]
    counts = (job.gpus << doublings for doublings in range(1, 11) if job.gpus << doublings <= _MOST_GPUS)
    larger = (_fewest_changes(replace(job, gpus=count), card) for count in counts)
    lighter = [replace(job, has_ema=False)] * job.has_ema
    lighter += [replace(job, weights=job.weights_with_lora)] if job.weights_with_lora else []
    searches = (larger, (_fewest_changes(each, card) for each in lighter))
    found = [next(filter(None, search), None) for search in searches]
    return [Remedy(each, _options(job, each)) for each in found if each]


def _fewest_changes(job: Job, card: Card) -> Job | None:
    for count in range(len(_LEVERS) + 1):
        for levers in itertools.combinations(_LEVERS, count):
            for changed in _pulled(job, levers):
                if memory(changed, card).total <= card.usable:
                    return changed
    return None


def _pulled(job: Job, levers: tuple[Lever, ...]) -> Iterator[Job]:
    if not levers:
        yield job
        return
    for changed in levers[0](job):
        yield from _pulled(changed, levers[1:])


def _recomputing(job: Job) -> Iterator[Job]:
    if job.recompute not in ("auto", True):
        yield replace(job, recompute="auto")
    if job.recompute is not True:  # which also does without cached casts
        yield replace(job, recompute=True)


def _smaller_batches(job: Job) -> Iterator[Job]:
    for parts in _divisors(job.batch_size)[1:]:
        yield replace(job, batch_size=job.batch_size // parts, accumulation=job.accumulation * parts)


def _cached(job: Job) -> Iterator[Job]:
    if job.can_cache and not job.has_cache and job.encoder_bytes:
        yield replace(job, has_cache=True)
    if job.live_text_bytes:
        yield replace(job, has_cache=True, live_text_bytes=0)


def _viewing(job: Job) -> Iterator[Job]:
    if job.copies_gradients:
        yield replace(job, buckets="views")


def _sharded(job: Job) -> Iterator[Job]:
    if job.shards < job.gpus:
        yield replace(job, is_sharded=True, shard_size=None)
    elif job.is_sharded and job.gpus == 1:  # without FSDP, frozen matrices take half
        yield replace(job, is_sharded=False)


def _split(job: Job) -> Iterator[Job]:
    for size in _divisors(job.gpus):
        if size > job.context and size % job.context == 0 and job.heads and job.heads % size == 0:
            yield replace(job, context=size)


def _syncing(job: Job) -> Iterator[Job]:
    if job.is_sharded and not job.syncs_micro_batches:
        yield replace(job, syncs_micro_batches=True)


def _resharding(job: Job) -> Iterator[Job]:
    if not job.reshards:
        yield replace(job, reshards=True)


_LEVERS: tuple[Lever, ...] = (
    _recomputing,
    _smaller_batches,
    _cached,
    _viewing,
    _sharded,
    _split,
    _syncing,
    _resharding,
)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _options(old: Job, new: Job) -> str:
    spelt = {
        "buckets": "--config ddp",
        "is_sharded": "--config fsdp" if new.is_sharded else "--trainer.strategy auto",
        "shard_size": "--trainer.strategy.shard_size null",
        "syncs_micro_batches": "--trainer.strategy.sync_micro_batches true",
        "reshards": "--trainer.strategy.reshard_after_forward true",
        "context": f"--context_parallel {new.context}",
        "recompute": f"--model.activation_checkpointing {str(new.recompute).lower()}",
        "batch_size": f"--data.batch_size {new.batch_size}",
        "accumulation": f"--trainer.accumulate_grad_batches {new.accumulation}",
        "has_cache": "--data.cache DIR",
        "live_text_bytes": "--data.live_text false",
        "has_ema": "--ema null",
        "weights": "--model.lora.rank 32",
    }
    changed = {name for name in spelt if getattr(old, name) != getattr(new, name)}
    changed |= {"context"} if old.splits_over_all and new.context != new.gpus else set()
    return " ".join(option for name, option in spelt.items() if name in changed)
