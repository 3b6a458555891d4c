from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.io import VerifiedCheckpointIO, write_checkpoint
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import ShardedTensor, split
from lightning_cosmos.errors import require
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.context_strategy import ContextSize, SharesSamples


class FSDP2Strategy(SharesSamples, ModelParallelStrategy):
    """FSDP2 and HSDP, on GPUs or CPUs, with checkpoints that any layout can load, locally or on S3.

    A `CosmosModule` shards itself. Another module calls `self.trainer.strategy.shard(self, blocks)` in
    `configure_model`. With `bf16-mixed` precision, weights are gathered in bf16 and gradients reduced in float32.

    Args:
        shard_size: The ranks that share one copy of the model, often a node's GPUs. By default all.
        context_size: The ranks that share each sample (context parallelism). They count towards `shard_size` too.
        reshard_after_forward: Free a block's gathered weights until its backward pass: less memory, more traffic.
        sync_micro_batches: Reduce gradients after every micro-batch. That is more traffic, but otherwise each rank
            holds whole gradients while it accumulates.
        timeout: The longest wait in a collective.
    """

    saves_shards = True

    def __init__(
        self,
        shard_size: int | None = None,
        *,
        context_size: ContextSize = 1,
        reshard_after_forward: bool = True,
        sync_micro_batches: bool = False,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        super().__init__(timeout=timeout)
        self.shard_size = shard_size
        self.context_size = context_size
        self.timeout = timeout
        self.reshard_after_forward = reshard_after_forward
        self.sync_micro_batches = sync_micro_batches
        self.checkpoint_io = VerifiedCheckpointIO()
        self._mesh: Any = None

    @property
    def device_mesh(self) -> Any:
        return self._mesh

    def setup_environment(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        super().setup_environment()
        size = self.world_size if self.shard_size is None else self.shard_size
        require(
            size >= 1 and self.world_size % size == 0,
            f"shard_size is {size}, which does not divide the {self.world_size} ranks. Use a divisor, or null for all.",
        )
        if self._mesh is None:
            axes = {"replicate": self.world_size // size, "shard": size} if size < self.world_size else {"shard": size}
            self._mesh = init_device_mesh(self.root_device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))

    def shard(self, module: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Shard each block, then what is left in each child of `module` that trains. A second call does nothing."""
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        if not sharding.fsdp_units(module):  # unlike DDP, FSDP does not make the ranks start alike
            for tensor in (*module.parameters(), *module.buffers()):
                if not tensor.is_meta:
                    first = tensor.detach().to(self.root_device).contiguous()
                    torch.distributed.broadcast(first, 0)
                    tensor.detach().copy_(first)
        mixed = self.precision_plugin.precision == "bf16-mixed"
        # Inputs keep their precision: autocast lowers those that can bear it.
        policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"mesh": self._mesh, "mp_policy": policy}
        for block in blocks:
            if not isinstance(block, FSDPModule):
                fully_shard(block, reshard_after_forward=self.reshard_after_forward, **options)
        for child in module.children():
            callable_child = not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
            if (
                callable_child
                and not isinstance(child, FSDPModule)
                and any(p.requires_grad for p in child.parameters())
            ):
                fully_shard(child, **options)

    def setup(self, trainer: Trainer) -> None:
        assert self.model is not None
        sharding.reshard(self.model)
        outside = [n for n, p in self.model.named_parameters() if p.requires_grad and not sharding.is_dtensor(p)]
        require(
            not outside,
            f"These trainable parameters are not sharded, so they would drift apart between ranks: "
            f"{', '.join(outside[:5])}. Move them into a submodule that is called, shard them in configure_model, or "
            "freeze them.",
        )
        super().setup(trainer)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self.model is not None
        units = [] if self.sync_micro_batches else sharding.fsdp_units(self.model)
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_requires_gradient_sync(True, recurse=False)

    # Checkpoints have the keys of an unsharded one, which is what lets every layout load every other's.

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        sharding.reshard(self.model)
        return self.model.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path = self.broadcast(storage.normalize(filepath))
        write_checkpoint(split(checkpoint, self.global_rank), path, Ranks())

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            storage.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        io = self.checkpoint_io if isinstance(self.checkpoint_io, VerifiedCheckpointIO) else VerifiedCheckpointIO()
        return io.open(checkpoint_path, Ranks(), weights_only is not False)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        # One tensor at a time, so that no rank holds more of the checkpoint than its own part.
        saved, present = checkpoint["state_dict"], self.lightning_module_state_dict()
        different = sorted(saved.keys() ^ present.keys())
        require(not (strict and different), f"The checkpoint and the model differ in: {', '.join(different[:5])}.")
        rest = {}
        for name, target in present.items():
            if name not in saved or sharding.is_dtensor(saved[name]):  # the module has put its own tensor there
                continue
            if not sharding.is_dtensor(target):
                rest[name] = saved[name]
                continue
            shapes = f"{tuple(saved[name].shape)} in the checkpoint and {tuple(target.shape)} in the model"
            require(saved[name].shape == target.shape, f"{name} is {shapes}.")
            sharding.local(target).copy_(sharding.local_part(saved[name], target))
        assert self.model is not None
        self.model.load_state_dict(rest, strict=False)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                index: {key: _placed(value, parameters[index]) for key, value in values.items()}
                for index, values in saved["state"].items()
            }
            optimizer.load_state_dict({**saved, "state": state})


def _placed(value: Any, parameter: Tensor) -> Any:
    """A piece of optimizer state, sharded like its parameter if it has that shape."""
    if not isinstance(value, Tensor | ShardedTensor):
        return value
    if value.shape != parameter.shape:
        return sharding.local_part(value, None).clone()
    return sharding.shard_like(sharding.local_part(value, parameter).to(parameter.device, copy=True), parameter)
