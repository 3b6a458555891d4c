"""Run folders as format version 1 stored them. Every later release must open them, so never regenerate these.

Each is two steps of `cosmos fit` with its own config.yaml; `expected.json` is what that release did next.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.modules import DiffusionModule, load_module
from tests.runs import column

VERSION_1 = Path(__file__).parent / "version_1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())


@pytest.mark.parametrize("kind", ["whole", "sharded"])
def test_a_version_1_run_resumes(tmp_path, monkeypatch, kind):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert load_checkpoint(kind)["cosmos_format_version"] == 1
    one_process = ["--trainer.strategy=auto", "--trainer.devices=1", "--data.batch_size=2"]
    assert main(["fit", f"--config={kind}/config.yaml", *one_process, "--trainer.max_steps=6", "--traceback"]) == 0
    for key, values in EXPECTED.items():
        assert list(column(kind, key).values()) == pytest.approx(values, rel=1e-3)


def test_a_version_1_checkpoint_opens_as_a_module():
    plain = DiffusionModule.load_from_checkpoint(VERSION_1 / "whole/checkpoints/iter_000000002.ckpt", weights_only=True)
    sharded = load_module(VERSION_1 / "sharded", ema=False)
    torch.testing.assert_close(plain.state_dict(), sharded.state_dict(), rtol=0, atol=1e-4)
