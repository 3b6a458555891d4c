"""The bookkeeping around CUDA graphs, on a CPU. `test_gpu.py` runs real ones."""

import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_cosmos import InputError, build
from lightning_cosmos.modules import weight_lender
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.block_graphs import BlockGraphs
from tests.runs import assert_same_run, fit, on_ranks, options

SETTINGS = {"trainer.precision": "bf16-mixed", "data.batch_size": 2, "data.image_fraction": 0.5}
SETTINGS |= {"model.net.attention_head_dim": 16, "trainer.max_steps": 8, "validation.every_n": 5}


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the tensors that it saw, and capturing leaves no usable result."""

    replays = 0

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

    tapes = []
    replacements = {"CUDAGraph": Tape, "graph": capture, "stream": nullcontext}
    for name in (*replacements, "current_device", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, replacements.get(name, Mock))
    monkeypatch.setattr("lightning_cosmos.networks.block_graphs._capture_stream", lambda device: Mock())
    monkeypatch.setattr(BlockGraphs, "_record", record_and_spoil)
    monkeypatch.setattr(weight_lender, "_has_graphs", lambda device: True)
    monkeypatch.setattr(Tape, "replays", 0)


@pytest.mark.parametrize("accumulation, fp8", [(1, False), (3, False), (2, True)])
def test_a_run_with_images_video_and_validation_is_unchanged(tmp_path, monkeypatch, accumulation, fp8):
    settings = SETTINGS | {"trainer.accumulate_grad_batches": accumulation, "model.fp8": fp8}
    fit(tmp_path / "plain", settings)
    use_tapes(monkeypatch)
    fit(tmp_path / "graphs", settings | {"model.cuda_graphs": True})
    assert Tape.replays == 8 * (1 + 3 * accumulation)  # the rounding; then the forward pass and two blocks' backward
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")


def runs_under_ddp(folder):
    settings = SETTINGS | {"trainer.accumulate_grad_batches": 2, "trainer.devices": 2, "preview": None}
    fit(f"{folder}/plain", settings, configs=["ddp"])
    use_tapes(pytest.MonkeyPatch())
    fit(f"{folder}/graphs", settings | {"model.cuda_graphs": True}, configs=["ddp"])
    assert Tape.replays == 8 * 7


def test_a_run_under_ddp_is_unchanged(tmp_path):
    on_ranks(2, runs_under_ddp, tmp_path)
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.parametrize("twice", ["forward", "backward"])
def test_a_pass_whose_activations_were_overwritten_is_refused(monkeypatch, twice):
    use_tapes(monkeypatch)
    net = CosmosDiT(num_attention_heads=1, attention_head_dim=16, num_layers=2, text_embed_dim=8, adaln_lora_dim=4)
    net.block_runner, inputs = BlockGraphs(), (torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 3, 8))
    loss = net(*inputs).sum()
    if twice == "forward":
        loss = loss + net(*inputs).sum()
    else:
        loss.backward(retain_graph=True)
    with pytest.raises(InputError, match="one forward and one backward"):
        loss.backward()


def test_their_memory_is_free_for_validation_and_for_previews(tmp_path, monkeypatch):
    use_tapes(monkeypatch)
    trainer, model, data = build("quickstart", options(tmp_path, SETTINGS | {"model.cuda_graphs": True}))
    graphs, alive = weakref.WeakSet(), []

    def look(net, inputs):
        graphs.update([net.block_runner] if net.block_runner else [])
        alive.append((net.training, len(graphs)))

    model.net.register_forward_pre_hook(look)
    trainer.fit(model, datamodule=data)
    assert set(alive) == {(True, 1), (False, 0)} and not graphs


def test_a_run_that_cannot_use_them_says_so_once(tmp_path, capsys):
    fit(tmp_path, {"model.cuda_graphs": True})
    assert capsys.readouterr().out.count("cuda_graphs is not used") == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_so_does_one_whose_whole_network_is_compiled(tmp_path, monkeypatch, capsys, compiled):
    use_tapes(monkeypatch)
    settings = SETTINGS | {"model.cuda_graphs": True, "trainer.max_steps": 3, "data.image_fraction": 0}
    trainer, model, data = build("quickstart", options(tmp_path, settings | {"validation": None, "preview": None}))
    if compiled:
        model.net.compile(backend="eager")
    try:
        trainer.fit(model, datamodule=data)
    finally:
        torch.compiler.reset()
    assert capsys.readouterr().out.count("cuda_graphs is not used") == compiled
    assert bool(Tape.replays) != compiled
