"""CUDA graphs, imitated on a CPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_cosmos.networks.fast import block_graphs
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs, Replay


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the tensors that it saw, and capturing leaves no usable result."""

    replays = samplings = 0  # in training, and without gradients

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.operations.append((operator, [_alias(each) for each in args], kwargs or {}, _alias(result)))
        return result

    def spoil(self):
        for operator, _, _, result in self.operations:
            for tensor in [] if operator._schema.is_mutable else _tensors(result):
                if tensor.is_floating_point():
                    tensor.untyped_storage().fill_(255)

    def replay(self):
        Tape.replays += 1
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.operations:
                again = operator(*args, **kwargs)
                for old, new in zip(_tensors(result), _tensors(again), strict=True):
                    old.untyped_storage().copy_(new.untyped_storage())


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _alias(value):
    return value.data if isinstance(value, torch.Tensor) else value


def use_tapes(monkeypatch):
    @contextmanager
    def capture(tape, **options):
        with tape:
            yield
        tapes.append(tape)

    def record_and_spoil(*args, record=BlockGraphs._record):
        record(*args)
        while tapes:
            tapes.pop().spoil()

    def spoil_and_replay(replay, *inputs, call=Replay.__call__):
        while tapes:
            tapes.pop().spoil()
        result = call(replay, *inputs)
        Tape.replays, Tape.samplings = Tape.replays - 1, Tape.samplings + 1
        return result

    tapes = []
    replacements = {"CUDAGraph": Tape, "graph": capture, "stream": nullcontext}
    for name in (*replacements, "current_device", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, replacements.get(name, Mock))
    monkeypatch.setattr("lightning_cosmos.networks.fast.block_graphs._capture_stream", lambda device: Mock())
    monkeypatch.setattr(BlockGraphs, "_record", record_and_spoil)
    monkeypatch.setattr(block_graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(Replay, "__call__", spoil_and_replay)
    monkeypatch.setattr(Tape, "replays", 0)
    monkeypatch.setattr(Tape, "samplings", 0)
