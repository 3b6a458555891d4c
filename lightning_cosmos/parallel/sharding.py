"""Working on one rank's part of a tensor, whether it is whole, a DTensor or a flat FSDP1 shard."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def is_dtensor(value: object) -> bool:
    # Importing DTensor is slow, and none can exist before someone has.
    api = sys.modules.get("torch.distributed.tensor")
    return api is not None and isinstance(value, api.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part, sharing memory with `tensor`."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def holders(tensor: Any) -> int:
    """How many ranks hold different parts of a tensor."""
    if not is_dtensor(tensor):
        return 1
    return math.prod(tensor.device_mesh.size(i) for i, at in enumerate(tensor.placements) if not at.is_replicate())


def chunk_bounds(size: int, chunks: int, index: int) -> tuple[int, int]:
    """Start and length of one shard, as torch cuts them: the last ones may be short or empty."""
    length = -(-size // chunks)
    start = min(index * length, size)
    return start, min(length, size - start)


def local_part(whole: Any, like: Any) -> Tensor:
    """The part of `whole` that this rank holds of `like`. `whole` needs only `narrow`, so it can stay on disk."""
    if is_dtensor(like):
        for axis, placement in enumerate(like.placements):
            if placement.is_shard():
                mesh = like.device_mesh
                bounds = chunk_bounds(whole.shape[placement.dim], mesh.size(axis), mesh.get_local_rank(axis))
                whole = whole.narrow(placement.dim, *bounds)
    return whole if isinstance(whole, Tensor) else whole.load()


def fill(targets: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
    """Copy this rank's part of the weights that have a target. One at a time: stored shards are joined as read."""
    for name, target in targets.items():
        if name in weights:
            local(target).copy_(local_part(weights[name], target))


def shard_like(part: Tensor, like: Any) -> Tensor:
    """Wrap this rank's part in the layout of `like`, without communication."""
    if not is_dtensor(like):
        return part
    return type(like).from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def flat_shard_group(model: nn.Module | None) -> "dist.ProcessGroup | None":
    """The ranks over which FSDP1 has cut the parameters into flat shards; None if it has not."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or model is None:
        return None
    wrapper = next((m for m in model.modules() if isinstance(m, fsdp.FullyShardedDataParallel)), None)
    if wrapper is None or wrapper.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD:
        return None
    return wrapper.process_group


def fsdp_units(model: nn.Module) -> list[Any]:
    """The modules that gather their parameters as one, under either version of FSDP."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)]


def own_class(module: nn.Module) -> type:
    """FSDP2 puts a subclass in its place."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return type(module).__bases__[-1] if fsdp and isinstance(module, fsdp.FSDPModule) else type(module)


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies that FSDP2 keeps after a forward pass with no backward."""
    for unit in fsdp_units(model):
        if hasattr(type(unit), "reshard"):
            unit.reshard()
