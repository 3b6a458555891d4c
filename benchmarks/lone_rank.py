"""`cosmos` as the first of many ranks, whose others do not exist: its memory and its computing time are real.

python -m benchmarks.lone_rank RANKS fit ...
"""

import sys
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_cosmos.cli.main import main


def _gather_objects(results: list[Any], own: Any, group: Any = None) -> None:
    results[:] = [own] * len(results)


def _gather(output: Any, own: Any, *_: Any, **__: Any) -> None:
    output.view(-1, own.numel()).copy_(own.flatten().clone())


def _scatter(output: Any, input: Any, *_: Any, **__: Any) -> None:
    output.copy_(input.flatten()[: output.numel()].view_as(output))


def _without_reductions(ddp: Any, *args: Any, init: Any = DistributedDataParallel.__init__, **kwargs: Any) -> None:
    init(ddp, *args, **kwargs)
    ddp.register_comm_hook(None, noop_hook)  # torch 2.11's fake all-reduce returns nothing that DDP accepts


if __name__ == "__main__":
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=int(sys.argv[1]))
    # The fake backend leaves some results unwritten, and arithmetic on garbage draws less power than on real values.
    with (
        patch("lightning.pytorch.trainer.connectors.data_connector._InfiniteBarrier", nullcontext),
        patch.object(DistributedDataParallel, "__init__", _without_reductions),
        patch.multiple(
            dist,
            new_group=lambda *_, **__: dist.group.WORLD,  # gloo would wait for the others
            new_subgroups=lambda *_, **__: (None, []),
            all_gather_object=_gather_objects,
            all_gather_into_tensor=_gather,
            all_to_all_single=_scatter,
            reduce_scatter_tensor=_scatter,
        ),
    ):
        sys.exit(main(sys.argv[2:]))
