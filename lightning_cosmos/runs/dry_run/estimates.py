"""One GPU's memory and time for a training step. The constants are fitted to runs on one H100."""

import math
from typing import NamedTuple

from lightning_cosmos.networks.fast.memory_plan import USABLE_SHARE, Mode, planned_modes
from lightning_cosmos.runs.dry_run.cards import Card
from lightning_cosmos.runs.dry_run.job import Job

_BACKWARD = 1.3  # a block's activations while its backward pass runs, with their gradients
_SELECTIVE_INPUTS = 2.03  # the input, self-attention's output, and its statistics
_SHARE_OF_PEAK = 0.49  # that compiled blocks reach over a whole step
_FLOAT8_GAIN = 1.29  # on matrix products, with their casts
_SHARE_OF_LINK = 0.8  # assumed, like the next two
GPUS_PER_MACHINE, NETWORK_GBS = 8, 50  # the second for each GPU


class Memory(NamedTuple):
    parts: dict[str, float]  # bytes
    modes: list[Mode]  # what each block recomputes

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class Time(NamedTuple):
    """Seconds of one optimizer step."""

    computing: float
    tokens: float  # exchanging them
    weights: float  # gathering them, and reducing their gradients

    @property
    def total(self) -> float:
        return sum(self)


class Traffic(NamedTuple):
    """Bytes that one GPU sends in one optimizer step."""

    tokens: float
    shards: float
    replicas: float


def memory(job: Job, card: Card) -> Memory:
    whole, is_mixed = job.weights.whole, job.arithmetic != "float32"
    rounded = whole.frozen_matrices if is_mixed and not job.is_sharded else 0
    has_whole_gradients = job.is_sharded and job.accumulation > 1 and not job.syncs_micro_batches
    parts = {
        "weights": (4 * whole.all - 2 * rounded) / job.shards,
        "gradients": 4 * whole.trained / job.shards + 4 * whole.trained * (has_whole_gradients or job.copies_gradients),
        "optimizer": job.optimizer_bytes * whole.trained / job.shards,
        "EMA": 4 * whole.trained / job.shards * job.has_ema,
        "encoders": job.running_encoder_bytes,
        "working copies": _gathered(job) if job.is_sharded else _cached_casts(job),
    }
    share = job.batch_size * _itemsize(job) / job.context
    given, kept = job.cost.input * share, (job.cost.kept + job.cost.exchanged / 2 * (job.context > 1)) * share
    if is_mixed and not job.is_sharded and not _cached_casts(job):
        kept += 2 * (job.weights.block.trained + job.weights.restacked)  # autocast's copies
    at_work = _BACKWARD * kept
    kept -= job.cost.spared_by_lora * share * (job.compiles and _is_mostly_frozen(job))
    modes: list[Mode] = [job.recompute] * job.blocks  # type: ignore[list-item]
    if job.recompute == "auto":
        modes = planned_modes(kept, given, job.blocks, card.gib * 2**30, sum(parts.values()))
    costs: dict[Mode, float] = {False: kept, "selective": _SELECTIVE_INPUTS * given, True: given}
    parts["activations"] = sum(costs[mode] for mode in modes[:-1]) + at_work
    if job.has_previews or not job.has_cache:  # between steps it takes their place, unless CUDA graphs hold on to it
        is_roomy = sum(parts.values()) + job.encoding_bytes <= USABLE_SHARE * card.gib * 2**30
        has_graphs = job.graphs and not any(modes) and (is_roomy or job.recompute != "auto")
        spare = 0 if has_graphs and not job.has_cache else parts["activations"]
        parts["VAE at work"] = max(0, job.encoding_bytes - spare)
    return Memory({name: size for name, size in parts.items() if size}, modes)


def _is_mostly_frozen(job: Job) -> bool:
    return job.weights.block.frozen >= job.weights.block.trained


def _itemsize(job: Job) -> int:
    return 4 if job.arithmetic == "float32" else 2


def _gathered(job: Job) -> float:
    """The blocks in use and on their way, what lies outside blocks, and one block's gradients as they are reduced."""
    whole, block = job.weights.whole, job.weights.block
    held = whole.all - (job.blocks - 3) * block.all if job.reshards else whole.all
    return _itemsize(job) * min(held, whole.all) + (_itemsize(job) + 4) * block.trained


def _cached_casts(job: Job) -> float:
    block = job.weights.block
    is_used = job.graphs or (job.compiles and (job.accumulation > 1 or block.frozen > 0))
    if not is_used or job.arithmetic == "float32" or job.recompute not in (False, "auto"):
        return 0
    frozen = block.frozen_matrices if job.arithmetic == "float8" else job.weights.restacked
    return 2 * job.blocks * (block.trained + frozen)


def traffic(job: Job, modes: list[Mode]) -> Traffic:
    """With ring collectives."""
    whole, replicas = job.weights.whole, job.gpus // job.shards
    passes = sum(3 if mode else 2 for mode in modes)
    tokens = passes * job.cost.exchanged * _itemsize(job) * job.batch_size * job.accumulation / job.context
    gathers = (2 if job.reshards else 1) * job.accumulation * _itemsize(job) * whole.all
    reductions = 4 * whole.trained * (job.accumulation if job.syncs_micro_batches else 1)
    return Traffic(
        tokens * (1 - 1 / job.context),
        (gathers + reductions) * (1 - 1 / job.shards),
        2 * reductions / job.shards * (1 - 1 / replicas),
    )


def seconds(job: Job, card: Card, modes: list[Mode], computing: float | None = None) -> Time | None:
    """As if no transfer overlapped with computing. `computing` replaces the estimate of that with a measurement."""
    if computing is None:
        if job.arithmetic == "float32" or not card.tflops:
            return None
        attention = job.cost.attention_flops * (3 * job.blocks + modes.count(True))
        passes = 2 if _is_mostly_frozen(job) else 3  # frozen weights get no gradient
        matrices = job.cost.matrix_flops * ((passes + 1) * job.blocks - modes.count(False))
        flops = attention + matrices / (_FLOAT8_GAIN if job.arithmetic == "float8" else 1)
        computing = flops * job.samples / job.gpus / (_SHARE_OF_PEAK * card.tflops * 1e12)
    sent = traffic(job, modes)
    across = max(0, 1 - GPUS_PER_MACHINE / job.context) / (1 - 1 / job.context) if job.context > 1 else 0
    tokens = sent.tokens * max((1 - across) / card.link_gbs, across / NETWORK_GBS)
    weights = sent.shards / _ring_gbs(card, job.shards, 1) + sent.replicas / _ring_gbs(card, job.gpus, job.shards)
    return Time(computing, tokens / _SHARE_OF_LINK / 1e9, weights / _SHARE_OF_LINK / 1e9)


def _ring_gbs(card: Card, span: int, stride: int) -> float:
    """A ring that leaves the machine uses the network cards of all its members there."""
    return (
        card.link_gbs
        if span <= GPUS_PER_MACHINE
        else min(card.link_gbs, math.ceil(GPUS_PER_MACHINE / stride) * NETWORK_GBS)
    )
