"""Cosmos 3 from scratch: resuming, layouts and the fast path change nothing."""

import functools
import json

import pytest
import torch

from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.kernels import float8
from lightning_cosmos.modules import export_run, load_module
from lightning_cosmos.networks import Cosmos3DiT
from lightning_cosmos.networks.fast import blocks
from tests.commands import assert_same_run, column, on_ranks
from tests.networks.fast.tapes import Tape, use_tapes
from tests.post_training import cosmos

SMALL = {
    "model.optimizer": "torch.optim.AdamW",
    "model.optimizer.lr": 0.003,
    "model.optimizer.eps": 1e-3,  # Adam would turn rounding in gradients near zero into steps of full size
    "model.objective.prediction": "velocity",
    "model.scheduler.warm_up_steps": 1,
    "model.net.hidden_size": 32,
    "model.net.intermediate_size": 32,
    "model.net.meta_init": True,
    "data.demo_files": 20,
    "data.num_frames": 3,  # with a row of three patches, an odd number of tokens
    "data.height": 4,
    "data.width": 10,
    "data.batch_size": 4,
    "data.image_fraction": 0.5,
    "trainer.max_steps": 4,
    "trainer.log_every_n_steps": 1,
    "validation.every_n": 4,
    "preview.steps": 2,
    "preview.every_n": 4,
}


def fit(run, changes=None, *overlays):
    values = SMALL | {"trainer.default_root_dir": str(run)} | (changes or {})
    flags = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in values.items()]
    cosmos("fit", *(f"--config={name}" for name in ("cosmos3_quickstart", *overlays)), *flags)
    return run


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("reference"))


def test_resuming_is_exact_and_the_export_starts_another_run(reference, tmp_path, caplog):
    fit(tmp_path / "run", {"trainer.max_steps": 2})
    assert_same_run(fit(tmp_path / "run"), reference)
    assert column(reference, "val/loss")[4] < column(reference, "val/loss")[0]
    exported = Cosmos3DiT.from_pretrained(export_run(reference, tmp_path / "model")).state_dict(prefix="net.")
    torch.testing.assert_close(dict(exported), dict(load_checkpoint(reference)["ema_state_dict"]), rtol=0, atol=0)
    assert "the generator alone" in caplog.text


def in_each_layout(folder):
    halves, whole = {"trainer.devices": 2, "data.batch_size": 2}, {"trainer.precision": "32-true"}
    fit(f"{folder}/ddp", halves, "ddp")
    fit(f"{folder}/fsdp", halves | whole | {"model.activation_checkpointing": True}, "fsdp")
    fit(f"{folder}/context", {"trainer.devices": 2}, "ddp", "context_parallel")


@pytest.mark.slow
def test_every_layout_matches_one_process(reference, tmp_path):
    on_ranks(2, in_each_layout, tmp_path)
    for layout in ("ddp", "fsdp", "context"):
        assert_same_run(tmp_path / layout, reference, 1e-4)


@pytest.mark.parametrize(
    "changes", [{"model.fp8": True}, {"model.lora.rank": 2, "model.net.hidden_act": "silu"}], ids=str
)
def test_rounded_weights_and_graphs_give_the_run_of_autocast(tmp_path, monkeypatch, changes):
    settings = changes | {"trainer.precision": "bf16-mixed", "trainer.accumulate_grad_batches": 2, "data.batch_size": 2}
    settings |= {"trainer.max_steps": 1 if "model.fp8" in changes else 4}  # FP8 makes the least rounding grow
    fit(tmp_path / "autocast", settings)
    plain = load_module(tmp_path / "autocast").generate("a red disc", steps=3, guidance=2.0)
    use_tapes(monkeypatch)
    fit(tmp_path / "graphs", settings | {"model.cuda_graphs": True})
    assert Tape.replays == settings["trainer.max_steps"] * (
        1 + 2 * 4
    )  # the rounding; then the forward pass and three blocks' backward
    for key in ("train/loss", "clip_grad_norm/global"):
        assert column(tmp_path / "graphs", key) == pytest.approx(column(tmp_path / "autocast", key), rel=0.01)
    assert torch.equal(load_module(tmp_path / "autocast").generate("a red disc", steps=3, guidance=2.0), plain)
    assert Tape.samplings


@pytest.mark.slow
def test_all_blocks_share_one_compiled_graph_for_each_shape(reference, tmp_path, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, compile = [], functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(blocks, "_compiled_run", functools.cache(blocks._compiled_run.__wrapped__))
    assert_same_run(fit(tmp_path, {"model.compile": True}), reference, 1e-5)
    assert len(graphs) == 2  # images and video


def test_auto_admits_graphs_although_a_block_sees_only_its_part_of_the_text(tmp_path, monkeypatch):
    use_tapes(monkeypatch)
    settings = {"trainer.precision": "bf16-mixed", "data.batch_size": 2, "data.image_fraction": 0}
    fit(
        tmp_path,
        settings | {"trainer.max_steps": 6, "model.cuda_graphs": True, "model.activation_checkpointing": "auto"},
    )
    assert Tape.replays


def test_edges_activation_is_part_of_its_fp8_casts(tmp_path, monkeypatch):
    seen, cast_backward = [], float8.cast_backward
    monkeypatch.setattr(float8, "cast_backward", lambda *inputs: seen.append(inputs[-1]) or cast_backward(*inputs))
    settings = {"trainer.precision": "bf16-mixed", "data.batch_size": 2, "trainer.max_steps": 4}
    for fp8 in (False, True):
        fit(tmp_path / str(fp8), settings | {"model.fp8": fp8})
    assert seen == ["relu2"] * 4 * 3
    for key in ("train/loss", "clip_grad_norm/global"):
        assert column(tmp_path / "True", key) == pytest.approx(column(tmp_path / "False", key), rel=0.05)
