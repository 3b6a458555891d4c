"""The processes that generate one video together, and the weights that they shard if one card cannot hold them."""

import atexit
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from lightning.fabric import Fabric

from lightning_cosmos.checkpoints.ranks import Ranks, choose_gloo_interface
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks.projection import Projection
from lightning_cosmos.parallel.context import ALONE, ContextGroup, check_divides
from lightning_cosmos.parallel.context_strategy import ContextSize
from lightning_cosmos.runs import launchers
from lightning_cosmos.runs.wiring import quiet_libraries

T = TypeVar("T")

_PATIENCE = 30  # seconds
_ROOM_FOR_WEIGHTS = 0.5  # of a card or a machine; activations, the encoders and copies take the rest


class Team(NamedTuple):
    """This process's place among all that sample. By default it is alone."""

    context: ContextGroup = ALONE
    device: torch.device | None = None
    local_rank: int = 0
    local_ranks: int = 1
    group: int = 0  # which of the job's context groups it is in
    groups: int = 1
    smallest_card: float = float("inf")  # in bytes

    def in_turns(self, load: Callable[[], tuple[T, int]]) -> T:
        """Run `load`, which also says how much host memory it needed, on as many ranks at once as that allows."""
        if self.context.size == 1:
            return load()[0]
        everyone, results = Ranks(), []

        def turn(local_ranks: range) -> int:
            if self.local_rank in local_ranks:
                results.append(load())
            return results[0][1] if results else 0

        needed = max(everyone.each(lambda: turn(range(1))))
        at_once = max(1, int(_ROOM_FOR_WEIGHTS * min(everyone.each(_host_bytes)) / needed))
        for start in range(1, self.local_ranks, at_once):
            everyone.each(lambda: turn(range(start, start + at_once)))  # noqa: B023
        return results[0][0]

    def place(self, module: DiffusionModule, device: torch.device, dtype: Any, shard_weights: bool | None) -> int:
        """Make the module ready to sample there. Returns the bytes that it took as it was loaded."""
        loaded = _weight_bytes(module)
        module.check_split(self.context.size)
        module.round_for_sampling(device, dtype)
        is_too_large = self.context.size > 1 and _weight_bytes(module) > _ROOM_FOR_WEIGHTS * self.smallest_card
        if is_too_large if shard_weights is None else shard_weights:
            require(dtype != "float8", "Sharded weights do not run in float8. Use bfloat16, or --no-shard_weights.")
            self._shard(module, device)
        module.to(device)
        return loaded

    def _shard(self, module: DiffusionModule, device: torch.device) -> None:
        """Only the large matrices, which have one precision."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        if self.context.group is None:
            raise InputError("--shard_weights needs ranks to shard over. Add --context_parallel with their number.")
        mesh = DeviceMesh.from_group(self.context.group, device.type)
        for block in module.requires_grad_(False).blocks():
            large = {layer.weight for layer in block.modules() if isinstance(layer, Projection)}
            small = {weight for weight in block.parameters() if weight not in large}
            fully_shard(block, mesh=mesh, reshard_after_forward=True, ignored_params=small)
        if self.context.rank == self.group == 0:
            log.info(f"The network's weights are sharded over {self.context.size} ranks.")


def join(size: ContextSize | None, device: str | None) -> Team:
    """Join the ranks of torchrun or srun or, without those, have Lightning start this program once for each."""
    if size in (None, 1):
        return Team()
    require(size == "all" or isinstance(size, int) and size > 0, f"--context_parallel is {size}; use a number or all.")
    kind = device or ("cuda" if torch.cuda.is_available() else "cpu")
    require(kind in ("cpu", "cuda"), f"--device is {kind}, and each rank needs its own. Use cuda or cpu.")
    present = torch.cuda.device_count() if kind == "cuda" else None
    nodes, local = launchers.machines() or (1, (present or 1) if size == "all" else int(size or 1))
    require(present is None or local <= present, f"{local} ranks need as many GPUs, and this machine has {present}.")
    size = nodes * local if size == "all" else int(size or 1)
    check_divides(size, nodes * local, f"the {nodes * local} ranks")
    if size == 1:
        return Team()
    quiet_libraries()
    choose_gloo_interface()
    fabric = Fabric(accelerator=kind, devices=local, num_nodes=nodes, strategy="ddp", plugins=launchers.cluster())
    fabric.launch()
    atexit.register(_end, getattr(fabric.strategy.launcher, "procs", []))
    context = ContextGroup.of_neighbours(size, fabric.device)
    card = context.least(torch.cuda.mem_get_info(fabric.device)[1]) if kind == "cuda" else float("inf")
    groups = (fabric.global_rank // size, fabric.world_size // size)
    return Team(context, fabric.device, fabric.local_rank, local, *groups, card)


def _end(started: list[subprocess.Popen]) -> None:
    """After an error on the first rank alone, the others would hold their GPUs until a collective timed out."""
    with suppress(subprocess.TimeoutExpired):
        for process in started:
            process.wait(_PATIENCE)
    for process in started:
        process.terminate()


def _weight_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
