"""What a release stored opens, whole, and gives what it gave then. Never write these fixtures again.

`3560f29/` is from `freeze.py`. `version_1/` has two steps of a whole and of a sharded run, with what came next.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.modules import DiffusionModule, export_run, load_module
from lightning_cosmos.networks import CosmosDiT, LoRA
from tests.commands import column
from tests.released.freeze import DRAW, HALFWAY, RUNS, STEPS, cosmos, network_inputs, options

VERSION_1, RELEASE = Path(__file__).parent / "version_1", Path(__file__).parent / "3560f29"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())
CURVES = json.loads((RELEASE / "curves.json").read_text())
OUTPUTS = load_file(RELEASE / "outputs.safetensors")
# A new run gets the quickstart's recipe of then only by asking for it. A run that it started keeps it by itself.
RELEASED_RECIPE = [
    "--model.optimizer=torch.optim.AdamW",
    "--model.objective.prediction=velocity",
    "--model.objective.shift=2",
    "--model.conditioning.frame_probabilities=[0.4,0.3,0.3]",
    "--model.scheduler.f_min=1",
]


def new_run(name, *more):
    config, *own = options(name)
    cosmos(
        "fit", config, *RELEASED_RECIPE, *own, *more, "--trainer.default_root_dir=new", f"--trainer.max_steps={STEPS}"
    )


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))


def assert_follows_the_curve(run, name):
    """Every key of every row, and its value unless it is a time. Other processors round a little differently."""
    rows = load_metrics(run)
    for row, golden in zip(rows, CURVES[name], strict=True):
        values = {key: value for key, value in golden.items() if not key.startswith(("timer/", "throughput/"))}
        assert {key: row.get(key) for key in values} == pytest.approx(values, rel=1e-4)
    assert set().union(*CURVES[name]) <= set().union(*rows)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_has_the_golden_curve_and_every_metric_key(stored, name):
    new_run(name)
    assert_follows_the_curve("new", name)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_left_halfway_resumes_to_its_unbroken_losses(stored, name, capsys):
    cosmos("fit", *options(name), f"--trainer.default_root_dir={name}", f"--trainer.max_steps={STEPS}")
    printed = capsys.readouterr()
    assert f"Resuming from iteration {HALFWAY}" in printed.out and "Warning" not in printed.err
    assert printed.out.count("Changed since the last start") == 1
    assert_follows_the_curve(name, name)


def test_the_cache_is_used_as_it_is(stored):
    def files():
        return {file: file.read_bytes() for file in Path("cache").rglob("*") if file.is_file()}

    before = files()
    cosmos("prepare", *options("edm"))
    assert files() == before
    shutil.rmtree("clips")
    new_run("edm", "--data.root=null")
    assert_follows_the_curve("new", "edm")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_draws_the_same_clips(name):
    module = load_module(RELEASE / name, pretrained=RELEASE / "exports/diffusers")
    clips = module.generate(["a red disc moving left", ""], **DRAW)
    torch.testing.assert_close(clips, OUTPUTS[f"{name}.clips"], rtol=0, atol=1)


@pytest.mark.parametrize("export", ["diffusers", "model.pt"])
def test_an_export_opens(export):
    net = CosmosDiT.from_pretrained(str(RELEASE / "exports" / export))
    torch.testing.assert_close(net(*network_inputs()), OUTPUTS["flow.prediction"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("start", ["lora", "exports/adapters.safetensors"])
def test_its_adapters_start_a_branch_with_another_alpha(start):
    base, lora = str(RELEASE / "exports/diffusers"), LoRA(rank=2, alpha=32)
    module = DiffusionModule(pretrained=base, lora=lora, init_from=str(RELEASE / start), init_from_ema=start == "lora")
    module.configure_model()
    torch.testing.assert_close(module.net(*network_inputs()), OUTPUTS["lora.prediction"], rtol=0, atol=1e-5)


def test_a_run_exports_what_it_exported(tmp_path):
    base = RELEASE / "exports/diffusers"
    export_run(RELEASE / "flow", tmp_path)
    export_run(RELEASE / "lora", tmp_path / "adapters.safetensors", pretrained=base)
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads((base / "config.json").read_text())
    for old in (base / "diffusion_pytorch_model.safetensors", base.parent / "adapters.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / old.name), load_file(old), rtol=0, atol=0)
    merged = CosmosDiT.from_pretrained(export_run(RELEASE / "lora", tmp_path / "merged.pt", pretrained=base))
    torch.testing.assert_close(merged(*network_inputs()), OUTPUTS["lora.prediction"], rtol=0, atol=1e-5)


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
