"""The copy to host memory: the only part of a save that training waits for."""

import copy
import mmap
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos.checkpoints.shards import Share, map_leaves

_SMALL = 1 << 18  # bytes; not worth a buffer of its own


class HostBuffers:
    """Page-locked buffers, kept between saves: a GPU fills them about ten times faster than fresh memory.

    torch's pinned allocator would round each up to a power of two, and so waste up to half.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, list[Tensor]] = {}
        self._locked: list[int] = []

    def reserve(self, sizes: Iterable[int], device: torch.device) -> None:
        """Make buffers for tensors of these byte sizes. This is the slow part, and may run in a thread."""
        for size, count in Counter(size for size in sizes if size >= _SMALL).items():
            buffers = self._buffers.setdefault(size, [])
            while len(buffers) < count:
                memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
                start = -memory.ctypes.data % mmap.PAGESIZE  # two buffers must not lock the same page
                memory[:: mmap.PAGESIZE] = 0  # touched here, rather than while the driver holds its lock
                buffers.append(torch.from_numpy(memory[start : start + size]))
                with torch.cuda.device(device):
                    if int(torch.cuda.cudart().cudaHostRegister(buffers[-1].data_ptr(), size, 0)) == 0:
                        self._locked.append(buffers[-1].data_ptr())

    def stage(self, share: Share) -> Share:
        """A copy that training can no longer change. It is valid until the next call."""
        leaves: list[Any] = []
        map_leaves([share.meta, share.pieces], leaves.append)
        on_gpu = {_identity(x): x for x in leaves if isinstance(x, Tensor) and x.is_cuda and x.layout == torch.strided}
        devices = {tensor.device for tensor in on_gpu.values()}
        if devices:
            self.reserve((tensor.nbytes for tensor in on_gpu.values()), next(iter(devices)))
        free = {size: iter(buffers) for size, buffers in self._buffers.items()}
        staged: dict[tuple[Any, ...], Tensor] = {}

        def stage(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            if value.layout != torch.strided:
                return value.detach().to("cpu", copy=True)
            if (key := _identity(value)) not in staged:  # tied weights stay one tensor
                if value.is_cuda and value.nbytes >= _SMALL:
                    buffer = next(free[value.nbytes]).view(value.dtype).view(value.shape)
                    staged[key] = buffer.copy_(value.detach(), non_blocking=True)
                else:
                    staged[key] = value.detach().to("cpu", copy=True)
            return staged[key]

        meta, pieces = map_leaves([share.meta, share.pieces], stage)
        for device in devices:
            torch.cuda.synchronize(device)
        return Share(meta, share.sharded, share.index, pieces)

    def release(self) -> None:
        while self._locked:
            torch.cuda.cudart().cudaHostUnregister(self._locked.pop())
        self._buffers.clear()


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
