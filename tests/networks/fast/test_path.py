"""Rounding the weights once an update must change nothing but the time taken."""

import gc

import pytest
import torch
from lightning.pytorch import Callback
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_cosmos import build
from lightning_cosmos.networks.fast import working_weights
from lightning_cosmos.networks.fast.float8_layers import cast_weight
from lightning_cosmos.networks.fast.matrices import StackedBlock
from tests.commands import assert_same_run, column, fit, on_ranks, options

ACCUMULATING = {"trainer.precision": "bf16-mixed", "trainer.accumulate_grad_batches": 3, "data.batch_size": 2}
ACCUMULATING |= {"model.net.attention_head_dim": 16, "preview": None}
ACCUMULATING |= {"model.cuda_graphs": True}  # a CPU has none, and goes on with rounded weights
BLOCKS = 2


@pytest.fixture
def copies():
    """The rounded copies of Q, K and V that blocks were handed, by address. Each must be of the present weights."""
    seen = {}

    def look(block, inputs):
        if isinstance(block, StackedBlock) and isinstance(inputs[-1], dict):
            matrix, present = inputs[-1]["qkv"], torch.cat([layer.weight for layer in block.stacks()["qkv"]])
            copy = matrix.float8.by_rows if matrix.float8 else matrix.weight
            expected = cast_weight(present).by_rows if matrix.float8 else present.bfloat16()
            assert torch.equal(copy.float(), expected.float())
            seen[copy.data_ptr()] = copy

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        yield seen


@pytest.mark.parametrize("fp8", [False, True])
def test_the_run_is_that_of_autocast(tmp_path, copies, fp8):
    settings = ACCUMULATING | {"model.fp8": fp8, "model.optimizer.eps": 1e-3}
    fit(tmp_path / "autocast", settings | {"model.cuda_graphs": False})
    assert not copies
    fit(tmp_path / "lent", settings)
    assert len(copies) == 6 * BLOCKS  # one an update, whatever its micro-batches
    assert_same_run(tmp_path / "lent", tmp_path / "autocast", 0.02 if fp8 else 0)  # FP8's gradients pass through bf16


@pytest.mark.parametrize(
    "changes",
    [
        {"model.activation_checkpointing": True},
        {"trainer.accumulate_grad_batches": 1},
        {"model.cuda_graphs": False},
    ],
    ids=str,
)
def test_no_copies_are_kept_unasked_or_where_they_would_only_take_memory(tmp_path, copies, changes):
    fit(tmp_path, ACCUMULATING | {"trainer.max_steps": 2} | changes)
    assert column(tmp_path, "train/loss") and not copies


def test_compile_asks_for_them_too(tmp_path, copies):
    with torch.compiler.set_stance("force_eager"):
        fit(tmp_path, ACCUMULATING | {"model.cuda_graphs": False, "model.compile": True})
    assert len(copies) == 6 * BLOCKS


def test_a_hook_on_a_weight_sees_every_gradient(tmp_path):
    trainer, model, data = build("quickstart", options(tmp_path, ACCUMULATING))
    shapes, weight = [], model.net.transformer_blocks[0].attn1.to_k.weight
    weight.register_hook(lambda gradient: shapes.append(gradient.shape))
    trainer.fit(model, datamodule=data)
    assert shapes == [weight.shape] * 18


def test_copies_outlive_neither_an_update_nor_a_failed_run(tmp_path, copies):
    class FailOnce(Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if batch_idx == 1:
                raise ZeroDivisionError

    trainer, model, data = build("quickstart", options(tmp_path / "failed", ACCUMULATING))
    trainer.callbacks.append(FailOnce())
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, datamodule=data)
    memory = [StorageWeakRef(copy.untyped_storage()) for copy in copies.values()]
    copies.clear()
    gc.collect()
    assert [each.expired() for each in memory] == [True] * BLOCKS

    trainer, _, data = build("quickstart", options(tmp_path / "again", ACCUMULATING))
    step = model.training_step
    model.training_step = lambda batch, batch_idx: None if batch_idx % 3 == 2 else step(batch, batch_idx)
    trainer.fit(model, datamodule=data)
    assert len(copies) == 6 * BLOCKS


@pytest.mark.parametrize("compiled", [pytest.param("module", marks=pytest.mark.slow), "net", "runner", "blocks"])
def test_compiling_any_part_loses_no_gradient(tmp_path, monkeypatch, compiled):
    def gradients(compiled):
        settings = ACCUMULATING | {"trainer.max_steps": 3, "validation": None, "data.image_fraction": 0}
        trainer, model, data = build("quickstart", options(tmp_path / str(compiled), settings))
        seen = []
        model.on_before_optimizer_step = lambda _: seen.extend(p.grad.flatten().clone() for p in model.parameters())
        if compiled == "net":
            model.net.compile(backend=backend)
        if compiled == "runner":  # as when the compiler gives up on the network's frame, and goes on inside it
            run = working_weights.WorkingWeights.run
            monkeypatch.setattr(
                working_weights.WorkingWeights, "run", torch.compile(lambda *a, **k: run(*a, **k), backend=backend)
            )
        for block in model.net.transformer_blocks if compiled == "blocks" else ():
            block.compile(backend=backend)
        trainer.fit(torch.compile(model, backend=backend) if compiled == "module" else model, datamodule=data)
        return torch.cat(seen)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, expected = [], gradients(None)
    try:
        assert (gradients(compiled) - expected).norm() < 1e-3 * expected.norm()
    finally:
        torch.compiler.reset()
    assert bool(graphs) == (compiled != "runner")


def gradients_under_ddp(folder):
    class Look(Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            gradients = [parameter.grad for parameter in pl_module.parameters()]
            seen.append(torch.cat([gradient.flatten() for gradient in gradients]))

        def on_after_backward(self, trainer, pl_module):
            if trainer.global_step > 1:  # DDP lays its buckets out anew after the first
                storages.update(parameter.grad.untyped_storage().data_ptr() for parameter in pl_module.parameters())

    results, storages = [], set()
    for lend in (True, False):
        seen = []
        settings = options(f"{folder}/{lend}", ACCUMULATING | {"trainer.devices": 2, "trainer.max_steps": 4})
        settings["model.cuda_graphs"] = lend
        trainer, model, data = build(["quickstart", "ddp"], settings)
        trainer.callbacks.insert(0, Look())
        trainer.fit(model, datamodule=data)
        results.append(torch.stack(seen))
    assert torch.equal(*results) and results[0].any()
    assert torch.equal(*model.all_gather(results[0]))
    assert len(storages) <= 4  # the gradients never leave the buckets


@pytest.mark.slow
def test_ddp_reduces_the_gradients_that_were_added_in_place(tmp_path):
    on_ranks(2, gradients_under_ddp, tmp_path)
