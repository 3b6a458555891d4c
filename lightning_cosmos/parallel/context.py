"""Context parallelism: the ranks of a group take the same samples, and each computes a share of their tokens.

Every rank gets the whole prediction and computes the whole loss. Its gradients are then those of its own tokens, once
for each rank of the group, so the usual mean over all ranks gives the gradients of one process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_cosmos.errors import require

T = TypeVar("T")


class ContextGroup:
    """The ranks that share each sample. Without a `group`, this process alone.

    Args:
        group: Their process group.
        hosts: The same ranks over gloo, to agree on small things without waiting for a GPU. By default `group`.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, hosts: "dist.ProcessGroup | None" = None) -> None:
        self.group, self._hosts = group, hosts or group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.number = len(_groups)  # by which a compiled graph names it
        _groups.append(self)

    @classmethod
    def of_neighbours(cls, size: int, device: torch.device, timeout: timedelta | None = None) -> "ContextGroup":
        """Divide all ranks into runs of `size`, so that a group lies within one machine if it can.

        `timeout` is for the hosts, which is where ranks wait for one that is late for a step.
        """
        from torch.distributed.device_mesh import init_device_mesh

        ranks = dist.get_world_size() if dist.is_initialized() else 1
        check_divides(size, ranks, f"the {ranks} ranks")
        if size == 1:
            return ALONE
        mesh = init_device_mesh(device.type, (ranks // size, size), mesh_dim_names=("data", "context"))
        return cls(mesh.get_group("context"), dist.new_subgroups(size, backend="gloo", timeout=timeout)[0])

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Inside, networks split their tokens, so all ranks of the group must call them with the same inputs."""
        global _splitting
        before, _splitting = _splitting, self
        try:
            yield
        finally:
            _splitting = before

    def first(self, value: T, device: torch.device | None = None) -> T:
        """The first rank's value. Its tensors on `device` travel between the devices, and the rest between hosts."""
        if self.size == 1:
            return value

        def outline(tensor: Tensor) -> Tensor:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") if tensor.device == device else tensor

        def fill(tensor: Tensor) -> Tensor:
            if self.rank == 0 and tensor.device == device:
                dist.broadcast(_bytes(tensor.contiguous()), group=self.group, group_src=0)
            elif tensor.is_meta:
                tensor = torch.empty_like(tensor, device=device)
                dist.broadcast(_bytes(tensor), group=self.group, group_src=0)
            return tensor

        sent = [None if self.rank else apply_to_collection(value, Tensor, outline, allow_frozen=True)]
        dist.broadcast_object_list(sent, group=self._hosts, group_src=0)
        return apply_to_collection(sent[0] if self.rank else value, Tensor, fill, allow_frozen=True)

    def least(self, number: float) -> float:
        if self.size == 1:
            return number
        dist.all_reduce(least := torch.tensor(number, dtype=torch.float64), dist.ReduceOp.MIN, self._hosts)
        return least.item()


_groups: list[ContextGroup] = []
ALONE = _splitting = ContextGroup()


@runtime_checkable
class HasContext(Protocol):
    context: ContextGroup


def context_of(trainer: Any) -> ContextGroup:
    return trainer.strategy.context if trainer and isinstance(trainer.strategy, HasContext) else ALONE


def splitting_group() -> ContextGroup:
    """The one whose `splitting` has been entered."""
    return _splitting


def check_divides(size: int, count: int, what: str) -> None:
    fitting = ", ".join(str(each) for each in range(1, count + 1) if count % each == 0)
    problem = f"Context parallelism over {size} ranks does not divide {what}."
    require(size >= 1 and count % size == 0, f"{problem} These sizes would, for --context_parallel: {fitting}.")


class Split(NamedTuple):
    """How one call's tokens are shared: each of its `rows`, such as frames, is cut into a run for every rank.

    Runs are padded to one length, so that all ranks run the same compiled code. Attention never sees the padding.
    """

    rows: int = 1
    length: int = 1  # of a row
    rank: int = 0
    ranks: int = 1
    group: int = 0

    @property
    def run(self) -> int:
        return -(-self.length // self.ranks)

    def share(self, x: Tensor, dim: int) -> Tensor:
        """This rank's run of `dim`, which has a row's length."""
        if self.ranks == 1:
            return x
        start = min(self.rank * self.run, self.length)
        return _padded(x.narrow(dim, start, min(self.run, self.length - start)), dim, self.run).contiguous()

    def whole(self, x: Tensor, dim: int) -> Tensor:
        """The inverse of `share`, on every rank."""
        if self.ranks == 1:
            return x
        return self._joined(_exchange(x.expand(self.ranks, *x.shape), self.group), dim)

    def attend(self, attention: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        """Call `attention` on all tokens of this rank's share of the heads. All tensors are (B, tokens, heads, E)."""
        if self.ranks == 1:
            return attention(*parts)
        by_rank = [part.unflatten(2, (self.ranks, -1)).movedim(2, 0) for part in parts]
        packed_PBRNHE = torch.cat(by_rank, dim=3).unflatten(2, (self.rows, self.run))
        packed_BSHE = self._joined(_exchange(packed_PBRNHE, self.group), 2).flatten(1, 2)
        out_BSHE = attention(*packed_BSHE.split([part.shape[3] for part in by_rank], dim=2))
        out_BRNHE = _padded(out_BSHE.unflatten(1, (self.rows, self.length)), 2, self.ranks * self.run)
        out_PBRNHE = _exchange(out_BRNHE.unflatten(2, (self.ranks, self.run)).movedim(2, 0), self.group)
        return out_PBRNHE.movedim(0, 3).flatten(3, 4).flatten(1, 2)

    def own_heads(self, x_BLHE: Tensor) -> Tensor:
        """Of keys or values that every rank holds whole, those that belong with the heads that `attention` gets."""
        return x_BLHE if self.ranks == 1 else x_BLHE.chunk(self.ranks, dim=2)[self.rank]

    def _joined(self, runs: Tensor, dim: int) -> Tensor:
        return runs.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, self.length)


UNSPLIT = Split()


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    return x if x.shape[dim] == length else F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, length - x.shape[dim]))


def _bytes(tensor: Tensor) -> Tensor:
    """Backends lack some types. A single value counts as contiguous with any stride, which `view` would refuse."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@torch.library.custom_op("lightning_cosmos::exchange", mutates_args=())
def _exchange(x: Tensor, group: int) -> Tensor:
    """Rank i's x[j] becomes rank j's x[i]. That is its own transpose, and so its own backward pass."""
    dist.all_to_all_single(received := x.new_empty(x.shape), x.contiguous(), group=_groups[group].group)
    return received


def _note_group(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.group = inputs[1]


_exchange.register_fake(lambda x, group: x.new_empty(x.shape))
_exchange.register_autograd(lambda ctx, d_x: (_exchange(d_x, ctx.group), None), setup_context=_note_group)
