"""One global batch gives one run, however it is spread, and any layout resumes any other."""

import shutil
from contextlib import ExitStack

import pytest
import torch
from lightning.pytorch import Callback

from lightning_cosmos import build, storage
from lightning_cosmos.checkpoints import load_checkpoint
from tests.commands import (
    arguments,
    assert_same_run,
    column,
    cosmos,
    finish,
    fit,
    free_port,
    on_ranks,
    options,
    started,
)

pytestmark = pytest.mark.slow
# Adam would turn rounding in gradients near zero into steps of full size.
COMMON = {"model.net.meta_init": True, "model.optimizer.eps": 1e-4, "checkpoint.keep": 9, "data.val_fraction": 0.2}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    fit(run, COMMON)
    return run


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hsdp"])
def test_a_layout_matches_one_process(tmp_path, reference, layout):
    changes = {} if layout == "hsdp" else {"data.batch_size": 1, "trainer.accumulate_grad_batches": 2}
    output = cosmos(arguments(tmp_path, COMMON | changes, layout))
    assert_same_run(tmp_path, reference, 1e-4)
    assert (tmp_path / "samples/iter_000000006.gif").exists() and output.count("Finished at iteration 6") == 1
    if layout != "ddp":
        names = ["checksums.json", "meta.ckpt", "shard_00000.ckpt", "shard_00001.ckpt"]
        assert storage.list_names(tmp_path / "checkpoints/iter_000000006") == names


def test_two_torchrun_nodes_match_one_process(tmp_path, reference):
    launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = arguments(tmp_path, COMMON | {"trainer.devices": 1, "trainer.num_nodes": 2}, "ddp")
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*launch, f"--node-rank={n}", "-m", "lightning_cosmos", *command))
            for n in (0, 1)
        ]
        for node in nodes:
            finish(node)
    assert_same_run(tmp_path, reference, 1e-4)


def test_each_layout_resumes_the_one_before_on_s3(bucket, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step, layout in enumerate(["single", "fsdp", "ddp", "hsdp", "fsdp", "single"], 1):
        changes = COMMON | {"trainer.max_steps": step, "preview": None, "validation.on_end": False}
        if step == 5:  # another number of shards
            changes |= {"trainer.devices": 4, "data.batch_size": 1}
        if layout == "single":
            fit(f"{bucket}/run", changes | {"data.batch_size": 1, "trainer.accumulate_grad_batches": 4})
        else:
            cosmos(arguments(f"{bucket}/run", changes, layout))
    assert_same_run(f"{bucket}/run", reference, 1e-4)
    assert not list(tmp_path.iterdir())


def test_the_fsdp_overlay_as_shipped_computes_in_bf16(tmp_path, reference):
    changes = {
        "trainer.devices": 2,
        "data.batch_size": 2,
        "model.init_from": str(reference),
        "model.init_from_ema": True,
    }
    cosmos(arguments(tmp_path, COMMON | changes, configs=["fsdp"]))
    start, expected = column(tmp_path, "val/loss")[0], column(reference, "val/loss")[6]
    assert start == pytest.approx(expected, rel=0.02) and start != pytest.approx(expected, rel=1e-6)
    assert {tensor.dtype for tensor in load_checkpoint(tmp_path)["state_dict"].values()} == {torch.float32}

    shard = tmp_path / "checkpoints/iter_000000006/shard_00001.ckpt"
    shutil.copy(tmp_path / "checkpoints/iter_000000004/shard_00001.ckpt", shard)  # whole, but from another save
    assert load_checkpoint(tmp_path)["global_step"] == 4


class Observer(Callback):
    def __init__(self):
        self.paths, self.reduced = [], []

    def setup(self, trainer, pl_module, stage):
        assert all(parameter.is_meta for parameter in pl_module.parameters())

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.paths.append(batch["sample_path"])

    def on_after_backward(self, trainer, pl_module):
        self.reduced.append(next(pl_module.net.transformer_blocks[0].parameters()).grad is not None)


def observe_fsdp(run):
    changes = {
        "trainer.devices": 2,
        "trainer.accumulate_grad_batches": 2,
        "data.batch_size": 2,
        "trainer.max_epochs": 2,
    }
    changes |= {"data.image_fraction": 0, "data.val_fraction": 0, "model.net.meta_init": True, "trainer.max_steps": -1}
    trainer, model, data = build(["quickstart", "fsdp"], options(run, changes))
    trainer.callbacks.insert(0, observer := Observer())
    trainer.fit(model, datamodule=data)
    assert observer.reduced == [False, True] * 4
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert held < 0.6 * sum(parameter.numel() for parameter in model.parameters())
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, observer.paths)
    order = [path for batches in zip(*everyone, strict=True) for batch in batches for path in batch]
    assert len(set(order)) == 16 and sorted(order[:16]) == sorted(order[16:]) and order[:16] != order[16:]


def test_fsdp_starts_on_meta_syncs_last_and_covers_each_epoch_once(tmp_path):
    on_ranks(2, observe_fsdp, tmp_path)
