import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_cosmos import internals
from lightning_cosmos.checkpoints.format import EMA_KEY, FORMAT_VERSION, VERSION_KEY, check_version
from lightning_cosmos.checkpoints.io import VerifiedCheckpointIO
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.networks.fast.path import FastPath
from lightning_cosmos.networks.network import Network, blocks_in, materialise
from lightning_cosmos.parallel import FSDP2Strategy, sharding
from lightning_cosmos.parallel.context import context_of
from lightning_cosmos.storage.recipes import NotDescribable, Recorded, argument_names, describe
from lightning_cosmos.storage.redaction import redact

DEFAULT_OPTIMIZER = functools.partial(AdamW, lr=1e-4, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1)
CLASS_KEY, UNDESCRIBED_KEY = "cosmos_module_class", "cosmos_undescribed"


class CosmosModule(Recorded, LightningModule):
    """Base for any model. A subclass defines `loss`; this supplies optimizer, schedule, sharding and compilation.

    Args:
        optimizer: Makes the optimizer from the parameters. By default AdamW as in Cosmos. Adam and AdamW run fused.
        scheduler: Makes a schedule from the optimizer. It advances with each optimizer step.
        compile: Compile the blocks, one by one, for training steps.
        activation_checkpointing: Recompute each block in the backward pass. `selective` keeps self-attention's output.
            `auto` recomputes only as much as the GPU's memory demands.
        fp8: Run a `CosmosDiT`'s large matrix products in FP8 in training. It pays only with `compile`.
        memory_format: The layout of 4D or 5D weights.
        init_from: Start a new run from the weights of a checkpoint, or of another run's newest.
        init_from_ema: Take its EMA weights.

    Example::

        class Regressor(CosmosModule):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.net = torch.nn.Linear(4, 1)

            def loss(self, batch):
                return (self.net(batch[0]) - batch[1]).square().mean()
    """

    cuda_graphs = False

    def __init__(
        self,
        *,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        compile: bool = False,
        activation_checkpointing: bool | Literal["selective", "auto"] = False,
        fp8: bool = False,
        memory_format: Literal["preserve", "contiguous", "channels_last", "channels_last_3d"] = "preserve",
        init_from: str | None = None,
        init_from_ema: bool = False,
    ) -> None:
        super().__init__()
        require(init_from or not init_from_ema, "init_from_ema needs init_from, the checkpoint to take it from.")
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.compile_blocks = compile
        self.activation_checkpointing = activation_checkpointing
        self.fp8 = fp8
        self.memory_format = memory_format
        self.init_from = init_from
        self.init_from_ema = init_from_ema
        self.configured_args: dict[str, Any] = {}  # the config that built this module, if one did
        self._placed_by: type | None = None
        self._fast_path = FastPath(compile, activation_checkpointing, fp8, graphs=False)

    def loss(self, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """The mean loss of a batch: a tensor, or a dict with `loss` and any other scalars to record."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch).")

    def blocks(self) -> list[nn.Module]:
        """The units of sharding, compilation and recomputation. By default the members of the outermost ModuleLists."""
        return blocks_in(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | Mapping[str, Tensor]:
        return self.loss(batch)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | Mapping[str, Tensor]:
        return self.loss(batch)

    # Building the model

    def configure_model(self) -> None:
        trainer = internals.attached_trainer(self)
        strategy = trainer.strategy if trainer else None
        require(
            strategy is None or isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy),
            f"{type(strategy).__name__} is not supported. Use one device, `--config ddp`, or `--config fsdp` "
            "(lightning_cosmos.parallel.FSDP2Strategy).",
        )
        self.check_split(context_of(trainer).size)
        first_time = self._placed_by is None
        device = strategy.root_device if strategy else torch.device("cpu")
        self._fast_path = FastPath(self.compile_blocks, self.activation_checkpointing, self.fp8, self.cuda_graphs)
        if first_time:
            self._fast_path.prepare(self, self.blocks(), device)
            self._set_memory_format()
        self._fast_path.plan_memory(self.blocks() if self.activation_checkpointing else [])
        if isinstance(strategy, FSDP2Strategy):
            strategy.shard(self, self.blocks())
        else:
            require(self._placed_by is not FSDP2Strategy, "This module is sharded. Load a new one from its checkpoint.")
        if first_time:
            self.init_weights(device)
        self._placed_by = FSDP2Strategy if isinstance(strategy, FSDP2Strategy) else object

    def check_split(self, ranks: int) -> None:
        """Refuse context parallelism over so many ranks, unless it would share the work."""
        networks = [part for part in self.modules() if isinstance(part, Network)] if ranks > 1 else []
        require(networks or ranks == 1, "This model has no Network to split its tokens. Leave context parallelism out.")
        for network in [each for each in networks if each.heads_to_split()] or networks:
            network.check_split(ranks)

    def _set_memory_format(self) -> None:
        if self.memory_format != "preserve":
            layout = getattr(torch, self.memory_format.replace("contiguous", "contiguous_format"))
            dimensions = {"channels_last": (4,), "channels_last_3d": (5,)}.get(self.memory_format, (4, 5))
            for parameter in self.parameters():
                if parameter.ndim in dimensions:
                    parameter.data = parameter.data.contiguous(memory_format=layout)

    def init_weights(self, device: torch.device) -> None:
        """Runs once, after sharding: give weights on the meta device their memory and values, then load any others."""
        for child in self.children():
            if any(parameter.is_meta for parameter in child.parameters()):
                materialise(child, device)
        self.load_start_weights()

    def cpu(self) -> Any:
        """Lightning calls this however a run ends. Failing on weights that are not made yet would hide an error."""
        self._fast_path.drop()
        return self if any(parameter.is_meta for parameter in self.parameters()) else super().cpu()

    def train(self, mode: bool = True) -> Any:
        if not mode:  # validation and previews may need the memory
            self._fast_path.drop()
        return super().train(mode)

    def load_start_weights(self) -> None:
        if self.init_from is None or self._resumes():
            return
        ranks = Ranks(alone=internals.attached_trainer(self) is None)
        checkpoint = VerifiedCheckpointIO().open(self.init_from, ranks)
        if self.init_from_ema:
            require(EMA_KEY in checkpoint, f"{self.init_from} has no EMA weights. Turn init_from_ema off.")
        weights = {**checkpoint["state_dict"], **(checkpoint[EMA_KEY] if self.init_from_ema else {})}
        own = self.state_dict()
        lacking = sorted(own.keys() - weights.keys() - self.optional_weights(checkpoint))
        misfits = [name for name in weights if name not in own or own[name].shape != weights[name].shape]
        require(not lacking, f"{listed(lacking, 1)} is missing from {self.init_from}. Use its network.")
        require(not misfits, f"{listed(misfits, 1)} does not fit this model in {self.init_from}. Use its network.")
        sharding.fill(own, weights)

    def optional_weights(self, checkpoint: Mapping[str, Any]) -> set[str]:
        """Names that `init_from` may lack."""
        return set()

    def _resumes(self) -> bool:
        """A resumed run must not depend on the checkpoint that it once started from, which may be gone."""
        trainer = internals.attached_trainer(self)
        return bool(trainer and getattr(trainer, "resuming", False))

    # Optimization

    def _new_optimizer(self, parameters: list[Any]) -> Optimizer:
        return (self.make_optimizer or DEFAULT_OPTIMIZER)(parameters)

    def _optimization(self) -> tuple[Optimizer, LRScheduler | None]:
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = self._new_optimizer(parameters)
        undecided = optimizer.defaults.get("fused") is None and optimizer.defaults.get("foreach") is None
        fusable = all(p.is_floating_point() and p.device.type in ("cuda", "cpu") for p in parameters)
        if type(optimizer) in (Adam, AdamW) and undecided and fusable:
            groups = [{**group, "fused": True} for group in optimizer.param_groups]
            optimizer = type(optimizer)(groups, fused=True)  # type: ignore[call-arg]
        return optimizer, self.make_scheduler(optimizer) if self.make_scheduler else None

    def configure_optimizers(self) -> Any:
        optimizer, scheduler = self._optimization()
        if scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Gradients that are views of DDP's buckets stay there. Dropping them would make a second copy of them all."""
        self._fast_path.note_update()  # here, as a subclass's `training_step` may leave ours out
        wrapper = self.trainer.model
        ddp = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        optimizer.zero_grad(set_to_none=ddp is None or not ddp.gradient_as_bucket_view or ddp.find_unused_parameters)

    def _apply_present_settings(self, checkpoint: dict[str, Any]) -> None:
        """Lightning would restore the stored rates and schedule, and so ignore changed ones. Replay ours instead."""
        optimizer, scheduler = self._optimization()
        stored = checkpoint["optimizer_states"][0]["param_groups"]
        require(
            [len(group["params"]) for group in stored] == [len(group["params"]) for group in optimizer.param_groups],
            "The checkpoint trained other parameters than this model does. Start a new run with init_from.",
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping a schedule without its optimizer
            for _ in range(checkpoint["global_step"] if scheduler else 0):
                scheduler.step()  # type: ignore[union-attr]
        for group, present in zip(stored, optimizer.param_groups, strict=True):
            group.pop("initial_lr", None)
            group.update({key: value for key, value in present.items() if key != "params"})
        checkpoint["lr_schedulers"] = [scheduler.state_dict()] if scheduler else []

    # Checkpoints

    def init_args(self) -> dict[str, Any]:
        """The arguments that rebuild this module, with its weights to come from a checkpoint."""
        return {
            **self.hparams,
            "optimizer": self.make_optimizer,
            "scheduler": self.make_scheduler,
            "compile": self.compile_blocks,
            "activation_checkpointing": self.activation_checkpointing,
            "fp8": False,  # whoever loads it may have no GPU for it
            "memory_format": self.memory_format,
            "init_from": None,
            "init_from_ema": False,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        arguments: dict[str, Any] = {}
        accepted = argument_names(type(self)) | self.made_with.keys()  # type: ignore[arg-type]
        # Secrets stay out, and so does what `save_hyperparameters` was told to leave out.
        chosen = self.hparams if internals.chose_hyperparameters(self) else self.made_with
        own = {k: v if k in chosen and redact({k: v}) == {k: v} else ... for k, v in self.made_with.items()}
        for name, value in {**self.configured_args, **own, **self.init_args()}.items():
            if isinstance(own.get(name), str | int) and not isinstance(value, str | int | None):
                value = own[name]  # a subclass makes the part from a name or a number
            try:
                arguments |= {name: describe(value)} if name in accepted else {}
            except NotDescribable:  # a lambda, say: whoever opens the checkpoint can pass it again
                if name in self.configured_args:
                    arguments[name] = self.configured_args[name]
                else:
                    checkpoint.setdefault(UNDESCRIBED_KEY, []).append(name)
        arguments["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
        checkpoint[CLASS_KEY] = None if self._class_path is ... else self._class_path
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = redact(arguments)
        checkpoint[VERSION_KEY] = FORMAT_VERSION

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_version(checkpoint)
        self.configured_args = self.configured_args or dict(checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        trainer = internals.attached_trainer(self)
        for name in checkpoint.get(UNDESCRIBED_KEY, ()):
            if not trainer and self.made_with.get(name) is None:
                log.warning(f"this checkpoint could not record `{name}`, which is back at its default. Pass `{name}=`.")
        own_optimizer = type(self).configure_optimizers is CosmosModule.configure_optimizers
        if trainer and trainer.state.fn == "fit" and own_optimizer and checkpoint.get("optimizer_states"):
            self._apply_present_settings(checkpoint)
