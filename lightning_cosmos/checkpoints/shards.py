"""A sharded checkpoint is a folder: one file for each shard, and `meta.ckpt`, written last, for all else.

`meta.ckpt` is the ordinary Lightning checkpoint, with a small description in place of each sharded tensor. Any layout
can therefore read it, and each rank reads only the rows that it needs.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import read_file
from lightning_cosmos.parallel import sharding

META_FILE = "meta.ckpt"
CHECKSUMS_FILE = "checksums.json"  # of the shards, in order
_MARK = "cosmos_sharded_tensor"


def shard_file(index: int) -> str:
    return f"shard_{index:05d}.ckpt"


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Rebuild nested containers with `function` applied to what they hold."""
    if isinstance(value, dict) and _MARK not in value:
        rebuilt = copy.copy(value)  # keeps the type, and a state dict's metadata
        for key, item in value.items():
            rebuilt[key] = map_leaves(item, function)
        return rebuilt
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, function) for item in value)
    return function(value)


@dataclasses.dataclass
class Share:
    """What one rank has to write of a checkpoint."""

    meta: dict[str, Any] | None  # on rank 0; the whole checkpoint if nothing is sharded
    sharded: bool = False
    index: int | None = None  # None on a rank whose shard another replica writes
    pieces: list[Tensor] = dataclasses.field(default_factory=list)

    def tensor_bytes(self) -> int:
        leaves: list[Any] = []
        map_leaves([self.meta, self.pieces], leaves.append)
        return sum(leaf.numel() * leaf.element_size() for leaf in leaves if isinstance(leaf, Tensor))


def split(checkpoint: dict[str, Any], rank: int) -> Share:
    """Every rank must call it."""
    share = Share(None)
    layout: list[Any] = []
    count = 0

    def describe(value: Any) -> Any:
        nonlocal count
        if not sharding.is_dtensor(value):
            return value
        mesh, placements = value.device_mesh, value.placements
        axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
        if len(axes) != 1 or not placements[axes[0]].is_shard() or layout not in ([], [mesh, axes]):
            return value.full_tensor()  # a layout other than FSDP's is stored whole
        layout[:] = [mesh, axes]
        share.sharded = True
        if all(mesh.get_local_rank(axis) == 0 for axis in range(mesh.ndim) if axis != axes[0]):
            share.index = mesh.get_local_rank(axes[0])
            share.pieces.append(sharding.local(value))
        count += 1
        shards, dim = mesh.size(axes[0]), placements[axes[0]].dim
        return {_MARK: count - 1, "shape": list(value.shape), "dim": dim, "shards": shards}

    meta = map_leaves(checkpoint, describe)
    share.meta = meta if rank == 0 else None
    return share


@dataclasses.dataclass(frozen=True)
class ShardedTensor:
    """A tensor that is still in its shard files."""

    read_shard: Callable[[int], list[Tensor]]
    shards: int
    number: int
    full_shape: tuple[int, ...]
    dim: int
    cuts: tuple[tuple[int, int, int], ...] = ()

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.full_shape)
        for dim, _, length in self.cuts:
            sizes[dim] = length
        return torch.Size(sizes)

    def narrow(self, dim: int, start: int, length: int) -> "ShardedTensor":
        return dataclasses.replace(self, cuts=(*self.cuts, (dim, start, length)))

    def load(self) -> Tensor:
        start = sum(offset for dim, offset, _ in self.cuts if dim == self.dim)
        end = start + self.shape[self.dim]
        parts = []
        for index in range(self.shards):
            first, length = sharding.chunk_bounds(self.full_shape[self.dim], self.shards, index)
            low, high = max(start, first), min(end, first + length)
            if low < high:
                parts.append(self.read_shard(index)[self.number].narrow(self.dim, low - first, high - low))
        tensor = torch.cat(parts or [self.read_shard(0)[self.number].narrow(self.dim, 0, 0)], self.dim)
        for dim, offset, length in self.cuts:
            tensor = tensor if dim == self.dim else tensor.narrow(dim, offset, length)
        return tensor


def attach_shards(meta: dict[str, Any], folder: str, open_now: Iterable[int] = ()) -> dict[str, Any]:
    """Turn the descriptions in `meta` into ShardedTensors. Other shards than `open_now` open when first needed."""
    read_shard = functools.cache(lambda index: read_file(storage.join(folder, shard_file(index))))
    for index in open_now:
        read_shard(index)

    def attach(value: Any) -> Any:
        if isinstance(value, dict):
            return ShardedTensor(read_shard, value["shards"], value[_MARK], tuple(value["shape"]), value["dim"])
        return value

    return map_leaves(meta, attach)
