import pytest
import torch

from lightning_cosmos import build
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.modules import export_run
from lightning_cosmos.networks import CosmosDiT
from tests.commands import arguments, assert_same_run, column, cosmos, fit, options

BF16 = {"trainer.precision": "bf16-mixed", "model.net.attention_head_dim": 16, "trainer.max_steps": 4, "preview": None}


def test_fp8_trains_like_bf16(tmp_path):
    fit(tmp_path / "bf16", BF16)
    fit(tmp_path / "fp8", BF16 | {"model.compile": False}, configs=["fp8"])
    ours, expected = column(tmp_path / "fp8", "train/loss"), column(tmp_path / "bf16", "train/loss")
    assert ours == pytest.approx(expected, rel=0.02) and ours != expected


@pytest.mark.parametrize("lora", [{}, {"model.lora.rank": 2}], ids=["full", "lora"])
def test_fp8_resumes_exactly_and_exports_what_it_trained(tmp_path, lora):
    settings = BF16 | lora | {"model.compile": False, "validation.on_end": False, "trainer.max_steps": 6}
    fit(tmp_path / "bf16", settings)
    fit(tmp_path / "whole", settings, configs=["fp8"])
    for steps in (2, 6):
        fit(tmp_path / "resumed", settings | {"trainer.max_steps": steps}, configs=["fp8"])
    assert column(tmp_path / "whole", "train/loss") != column(tmp_path / "bf16", "train/loss")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    exported = CosmosDiT.from_pretrained(export_run(tmp_path / "resumed", tmp_path / "out", ema=False))
    stored = {name.removeprefix("net."): t for name, t in load_checkpoint(tmp_path / "whole")["state_dict"].items()}
    for name, weight in exported.state_dict().items():
        down, up = (stored.get(name.replace(".weight", f".lora_{side}.weight")) for side in "AB")
        torch.testing.assert_close(weight, stored[name].float() + (0 if up is None else up @ down))


@pytest.mark.slow
def test_fp8_under_fsdp_follows_one_process(tmp_path):
    settings = BF16 | {"model.compile": False}
    fit(tmp_path / "one", settings, configs=["fp8"])
    for name, configs in (("fp8", ["fp8"]), ("bf16", [])):
        cosmos(arguments(tmp_path / name, settings, "fsdp", configs))
    sharded = column(tmp_path / "fp8", "train/loss")
    assert sharded == pytest.approx(column(tmp_path / "one", "train/loss"), rel=0.02)
    assert sharded != column(tmp_path / "bf16", "train/loss")


def test_lora_holds_frozen_matrices_in_bf16_and_computes_the_same(tmp_path):
    models = []
    for widen in (False, True):
        trainer, model, data = build("quickstart", options(tmp_path / str(widen), BF16 | {"model.lora.rank": 2}))
        if widen:
            model.on_fit_start = model.float
        trainer.fit(model, datamodule=data)
        models.append(model)
    layer = models[0].net.transformer_blocks[0].attn1.to_q
    assert (layer.weight.dtype, layer.lora_A.weight.dtype) == (torch.bfloat16, torch.float32)
    assert column(tmp_path / "False", "train/loss") == column(tmp_path / "True", "train/loss")
    assert models[0].generate("a disc", num_frames=1, height=8, width=8, steps=1).shape == (1, 3, 1, 8, 8)
