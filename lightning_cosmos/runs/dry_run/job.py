"""All that an estimate depends on, read from a config without making any weights."""

import dataclasses
import math
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from torch import nn

from lightning_cosmos import contracts
from lightning_cosmos.data import EpisodeDataModule, FolderDataModule, StreamDataModule
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.modules.base import DEFAULT_OPTIMIZER
from lightning_cosmos.networks import LoRA, Network
from lightning_cosmos.networks.costs import Arithmetic, BlockCost, TellsCost
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.fast.blocks import Recompute
from lightning_cosmos.networks.outlines import outline_of, released_parameters
from lightning_cosmos.networks.projection import Projection
from lightning_cosmos.parallel import FSDP2Strategy
from lightning_cosmos.parallel.context import check_divides
from lightning_cosmos.parallel.context_strategy import SharesSamples
from lightning_cosmos.runs.dry_run.cards import GIB
from lightning_cosmos.runs.wiring import CosmosCLI

MOST_GPUS = 1 << 16
Buckets = Literal["auto", "copies", "views"]  # what DDP reduces: copies of the gradients, or the gradients themselves
_TEXT_TOKENS = 512  # where captions are padded only to the longest, few reach the encoder's limit


class Counts(NamedTuple):
    """Of parameters."""

    trained: int
    frozen: int
    frozen_matrices: int  # those of the frozen that mixed precision keeps in 16 bits

    @property
    def all(self) -> int:
        return self.trained + self.frozen


class Weights(NamedTuple):
    whole: Counts
    block: Counts  # of the largest
    restacked: int  # frozen in one block, and multiplied as one matrix with others


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    weights: Weights
    weights_with_lora: Weights | None  # if it trains in full, and could take adapters
    blocks: int
    heads: int  # that context parallelism can divide
    tokens: int
    cost: BlockCost
    arithmetic: Arithmetic
    optimizer_bytes: float  # for each parameter
    encoder_bytes: float
    live_text_bytes: float  # the part of those that runs even with a cache
    encoding_bytes: float  # working memory
    batch_size: int
    accumulation: int
    recompute: Recompute
    compiles: bool
    graphs: bool
    has_ema: bool
    can_cache: bool  # so that training needs no encoder
    has_cache: bool
    has_previews: bool
    gpus: int
    context: int = 1
    splits_over_all: bool = False
    buckets: Buckets = "views"
    is_sharded: bool = False
    shard_size: int | None = None
    reshards: bool = True
    syncs_micro_batches: bool = False

    @property
    def running_encoder_bytes(self) -> float:
        return self.live_text_bytes if self.has_cache else self.encoder_bytes

    @property
    def shards(self) -> int:
        return (self.shard_size or self.gpus) if self.is_sharded else 1

    @property
    def copies_gradients(self) -> bool:
        has_views = self.buckets == "views" or (self.buckets == "auto" and self.context > 1)
        return self.gpus > 1 and not self.is_sharded and not has_views

    @property
    def samples(self) -> int:
        """Of one optimizer step."""
        return self.batch_size * self.accumulation * self.gpus // self.context


class _WeightlessCLI(CosmosCLI):
    def __init__(self, args: Sequence[str], scratch: str) -> None:
        self.scratch = scratch
        super().__init__(args, "check")

    def instantiate_classes(self) -> None:
        parts = Namespace(model=self.config.model, data=self.config.data, trainer=Namespace())
        parts.trainer.strategy = self.config.trainer.strategy
        if source := parts.model.get("init_args.pretrained"):
            parts.model.init_args.pretrained = outline_of(source, self.scratch)
        with torch.device("meta"):
            made = self.parser.instantiate(parts)
        self.model, self.datamodule, self.strategy = made.model, made.data, made.trainer.strategy


def read_job(args: Sequence[str], gpus: int | None) -> Job:
    with tempfile.TemporaryDirectory() as scratch:
        return _job(_WeightlessCLI(args, scratch), gpus)


def _job(cli: _WeightlessCLI, gpus: int | None) -> Job:
    model, data, trainer, strategy = cli.model, cli.datamodule, cli.config.trainer, cli.strategy
    if not isinstance(model, DiffusionModule) or not isinstance(data, StreamDataModule):
        raise InputError("--dry-run needs a DiffusionModule and one of our data modules. Try --trainer.max_steps 3.")
    net: Any = model.net
    blocks: Any = net.repeated_blocks() if isinstance(net, Network) else []
    unknown = f"--dry-run cannot size {type(net).__name__}, which does not tell its tokens or its blocks' cost."
    unknown += " Try a few steps instead: --trainer.max_steps 3."
    require(blocks and all(isinstance(block, TellsCost) for block in blocks), unknown)
    context = cli.config.context_parallel or (strategy.context_size if isinstance(strategy, SharesSamples) else 1)
    splits_over_all = context == "all"
    gpus = _configured_gpus(trainer, 1 if context == "all" else context) if gpus is None else gpus
    require(1 <= gpus <= MOST_GPUS, f"--gpus is {gpus}; use 1 to {MOST_GPUS:,}.")
    check_divides(context := gpus if context == "all" else context, gpus, f"the {gpus} GPUs")
    model.check_split(context)

    sample = _one_sample(model, data, cli.scratch)
    text = sample.get(contracts.TEXT_EMBEDDINGS)
    longest = min(getattr(model.text_encoder, "max_length", _TEXT_TOKENS), _TEXT_TOKENS)
    text_tokens = longest if text is None else text.shape[1]
    text_encoder = None if isinstance(data, EpisodeDataModule) and data.cache else model.text_encoder
    arithmetic: Arithmetic = "float32" if "16" not in str(trainer.precision) else "float8" if model.fp8 else "16-bit"
    tokens, weights = model.tokens_per_batch(sample), _weights(net)
    require(tokens, unknown)
    text_bytes = _encoder_bytes(text_encoder, net)
    return Job(
        weights=weights,
        weights_with_lora=None if model.lora else _with_lora(net),
        blocks=len(blocks),
        heads=net.heads_to_split(),
        tokens=tokens,
        cost=blocks[0].cost(tokens, text_tokens, arithmetic),
        arithmetic=arithmetic,
        optimizer_bytes=_optimizer_bytes(model.make_optimizer or DEFAULT_OPTIMIZER),
        encoder_bytes=_encoder_bytes(model.tokenizer, net) + text_bytes,
        live_text_bytes=text_bytes if isinstance(data, FolderDataModule) and data.live_text else 0,
        encoding_bytes=getattr(model.tokenizer, "memory_gib", 0) * GIB,
        batch_size=data.batch_size,
        accumulation=trainer.accumulate_grad_batches,
        recompute=model.activation_checkpointing,
        compiles=model.compile_blocks,
        graphs=model.cuda_graphs,
        has_ema=cli.config.ema is not None,
        can_cache=isinstance(data, FolderDataModule),
        has_cache=isinstance(data, FolderDataModule) and bool(data.cache),
        has_previews=cli.config.preview is not None or cli.config.evaluation is not None,
        gpus=gpus,
        context=context,
        splits_over_all=splits_over_all,
        buckets=_buckets(trainer.strategy),
        **_sharding(strategy, gpus),
    )


def _encoder_bytes(encoder: Any, net: Network) -> float:
    if not isinstance(encoder, PretrainedEncoder):
        return 0
    if (parameters := released_parameters(encoder, net)) is None:
        log.warning(f"The size of {type(encoder).__name__} is unknown, so the estimate leaves its weights out.")
    return (parameters or 0) * getattr(torch, encoder.dtype).itemsize


def _buckets(strategy: Any) -> Buckets:
    if strategy == "auto":
        return "auto"
    given = [] if isinstance(strategy, str) else [strategy.get(part, {}) for part in ("init_args", "dict_kwargs")]
    return "views" if any(each.get("gradient_as_bucket_view") for each in given) else "copies"


def _configured_gpus(trainer: Namespace, fewest: int) -> int:
    devices = trainer.devices
    if isinstance(devices, str) and "," in devices:
        devices = [each for each in devices.split(",") if each.strip()]
    if str(devices) in ("auto", "-1"):
        present, group = max(1, torch.cuda.device_count()) * trainer.num_nodes, max(1, fewest)
        return math.ceil(present / group) * group
    require(isinstance(devices, list) or str(devices).isdecimal(), f"--trainer.devices is {devices}. Give a number.")
    return (len(devices) if isinstance(devices, list) else int(devices)) * trainer.num_nodes


def _sharding(strategy: Any, gpus: int) -> dict[str, Any]:
    if not isinstance(strategy, FSDP2Strategy):
        return {}
    size = strategy.shard_size
    require(size is None or size >= 1 and gpus % size == 0, f"shard_size {size} does not divide the {gpus} GPUs.")
    choices = {"reshards": strategy.reshard_after_forward, "syncs_micro_batches": strategy.sync_micro_batches}
    return {"is_sharded": True, "shard_size": size, **choices}


def _one_sample(model: DiffusionModule, data: StreamDataModule, scratch: str) -> contracts.Batch:
    """A folder's size is in the config. A robot's frames depend on its cameras, so its data is opened."""
    if isinstance(data, FolderDataModule):
        model.check_size(*data.clip_size)
        return {contracts.VIDEO: torch.empty(1, 3, *data.clip_size, dtype=torch.uint8, device="meta")}
    trainer: Any = Trainer(accelerator="cpu", default_root_dir=scratch, barebones=True)
    trainer.strategy.connect(model)
    trainer.datamodule, model.trainer, data.trainer = data, trainer, trainer
    data.setup("fit")
    model.setup("fit")
    return data.preview_batch(1)


def _counts(module: nn.Module) -> Counts:
    def total(weights: Iterable[torch.Tensor], trained: bool) -> int:
        return sum(weight.numel() for weight in weights if weight.requires_grad == trained)

    matrices = [layer.weight for layer in module.modules() if isinstance(layer, Projection)]
    return Counts(total(module.parameters(), True), total(module.parameters(), False), total(matrices, False))


def _weights(net: Network) -> Weights:
    first: Any = net.stacked_blocks()[:1]
    stacks = [layers for block in first for layers in block.stacks().values() if len(layers) > 1]
    restacked = _counts(nn.ModuleList(layer for layers in stacks for layer in layers)).frozen
    return Weights(_counts(net), max(map(_counts, net.repeated_blocks())), restacked)


def _with_lora(net: Network) -> Weights | None:
    with suppress(InputError):
        LoRA().attach(net)
        return _weights(net)
    return None


def _optimizer_bytes(make: Any) -> float:
    """From one step on a small matrix."""
    matrix = nn.Parameter(torch.ones(64, 64))
    matrix.grad, optimizer = torch.ones(64, 64), make([matrix])
    optimizer.step()
    return sum(each.nbytes for each in optimizer.state[matrix].values() if torch.is_tensor(each)) / matrix.numel()
