import json
import shutil

import pytest
import torch
import yaml

from lightning_cosmos import build, storage
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.modules import DiffusionModule
from tests.checkpoints.test_files import flip
from tests.commands import arguments, assert_same_run, column, fit, options
from tests.footage import CLIPS, PHOTOS, footage


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    fit(run)
    return run


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_run_folder_and_the_closing_words(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_LOG_DIR", str(tmp_path / "slurm"))
    fit(run := tmp_path / "run", {"trainer.max_steps": 20, "trainer.callbacks+": "StragglerDetector"})
    out, err = capsys.readouterr()
    assert not err
    for place in ("metrics.jsonl", "samples", "checkpoints/iter_000000020.ckpt", "shapes-20x3"):
        assert f"{run}/{place}\n" in out and (run / place).exists()
    assert (tmp_path / "slurm/config.yaml").read_text() == (run / "config.yaml").read_text()
    assert list(column(run, "val/loss")) == [0, 3, 6, 9, 12, 15, 18, 20]
    assert column(run, "train@10/loss")[20] == pytest.approx(sum(column(run, "train/loss").values()) / 10)
    groups = {key.partition("/")[0] for key in load_metrics(run)[-1]}
    assert groups >= {"train", "train@10", "val", "clip_grad_norm", "optim", "timer", "throughput", "epoch"}
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["sample_counter"] == 80


def test_the_seed_alone_decides_the_run(tmp_path, finished):
    fit(tmp_path / "same", {"data.num_workers": 2, "model.activation_checkpointing": True})
    assert_same_run(tmp_path / "same", finished)
    fit(tmp_path / "other", {"seed_everything": 1})
    assert column(tmp_path / "other", "train/loss")[2] != column(finished, "train/loss")[2]


def test_accumulation_gives_the_same_rows(tmp_path):
    longer = {"trainer.max_steps": 30, "validation.every_n": 0, "checkpoint.every_n": 0}
    fit(tmp_path / "8", longer | {"data.batch_size": 8})
    fit(tmp_path / "4x2", longer | {"data.batch_size": 4, "trainer.accumulate_grad_batches": 2})
    assert column(tmp_path / "4x2", "train/loss") == pytest.approx(column(tmp_path / "8", "train/loss"), abs=1e-4)


def test_real_footage_trains(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in (*CLIPS[:2], *PHOTOS):
        shutil.copy(footage(name), data)
    changes = {"data.root": data, "data.clip_stride": 30, "trainer.max_steps": 40, "checkpoint.every_n": 0}
    fit(tmp_path / "run", changes | {"validation.every_n": 40})
    losses = column(tmp_path / "run", "val/loss")
    assert losses[40] < 0.7 * losses[0]


def test_stopping_anywhere_changes_nothing(tmp_path, finished):
    for steps in (1, 3, 4, 6):
        fit(tmp_path, {"trainer.max_steps": steps})
    assert_same_run(tmp_path, finished)
    assert len(list(tmp_path.glob("config.before-*.yaml"))) == 3


def test_the_loss_scale_is_restored(tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    for steps in (3, 5):
        trainer, model, data = build("quickstart", options(tmp_path, {"trainer.max_steps": steps}))
        trainer.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**40))
        trainer.fit(model, datamodule=data)
    assert trainer.precision_plugin.scaler.get_scale() == 2.0**35


def test_a_finished_run_says_so(copy, capsys):
    before = (copy / "metrics.jsonl").read_bytes()
    fit(copy, {"model.optimizer.lr": 0.5})
    out, err = capsys.readouterr()
    assert "already finished, at iteration 6" in out and "--model.optimizer.lr changed, but nothing was trained" in err
    assert (copy / "metrics.jsonl").read_bytes() == before


def test_its_own_config_reruns_it(copy, finished):
    flip(copy / "checkpoints/iter_000000006.ckpt")
    with open(copy / "metrics.jsonl", "a") as file:
        file.write('{"global_step": 8, "train/lo')
    assert main(["fit", f"--config={copy}/config.yaml", f"--trainer.default_root_dir={copy}"]) == 0
    assert_same_run(copy, finished)
    assert [json.loads(line)["global_step"] for line in (copy / "metrics.jsonl").open()] == [0, 2, 3, 4, 6]


def test_it_never_starts_over_silently(copy, capsys):
    for path in (copy / "checkpoints").iterdir():
        flip(path)
    assert main(arguments(copy, {"trainer.max_steps": 8})) == 1
    assert "are damaged" in capsys.readouterr().err and len(column(copy, "train/loss")) == 3


def test_changed_options_take_effect(copy, capsys):
    changes = {"model.optimizer.lr": 0.01, "model.optimizer.weight_decay": 0.3, "model.scheduler.warm_up_steps": 100}
    fit(
        copy,
        changes | {"model.scheduler.f_start": 0, "data.batch_size": 1, "trainer.max_steps": 8, "checkpoint.keep": 1},
    )
    row = load_metrics(copy)[-1]
    assert (row["optim/lr_0"], row["optim/weight_decay_0"], row["sample_counter"]) == pytest.approx((7e-4, 0.3, 26))
    assert storage.list_names(copy / "checkpoints") == ["iter_000000008.ckpt"]
    assert "--model.optimizer.lr from 0.003 to 0.01" in capsys.readouterr().out
    (earlier,) = copy.glob("config.before-*.yaml")
    assert yaml.safe_load(earlier.read_text())["trainer"]["max_steps"] == 6


@pytest.mark.parametrize(
    "key, value", [("model.net.rope_scale", [1, 2, 2]), ("seed_everything", 5), ("ckpt_path", "x")]
)
def test_options_that_cannot_are_refused_by_name(copy, capsys, key, value):
    before = (copy / "config.yaml").read_bytes()
    assert main(arguments(copy, {key: value})) == 2
    assert f"--{key} was" in capsys.readouterr().err and (copy / "config.yaml").read_bytes() == before


def test_a_changed_data_set_is_reported(copy, capsys):
    fit(copy, {"trainer.max_steps": 7})
    assert not capsys.readouterr().err
    for clip in sorted((copy / "shapes-20x3/videos").iterdir())[:2]:
        clip.unlink()
    fit(copy, {"trainer.max_steps": 8})
    assert "data set has changed since the checkpoint (19 training files then, 17 now)" in capsys.readouterr().err


def test_continuing_another_folders_checkpoint_never_touches_it(copy, finished, tmp_path):
    start = copy / "checkpoints/iter_000000002.ckpt"
    before = {path: path.read_bytes() for path in start.parent.iterdir()}
    for steps in (4, 6):
        fit(tmp_path / "new", {"ckpt_path": start, "checkpoint.keep": 1, "trainer.max_steps": steps})
    torch.testing.assert_close(
        *(dict(load_checkpoint(run)["state_dict"]) for run in (tmp_path / "new", finished)), rtol=0, atol=0
    )
    assert {path: path.read_bytes() for path in start.parent.iterdir()} == before


@pytest.mark.parametrize("ema", [False, True])
def test_a_new_run_from_weights_or_their_average(copy, tmp_path, ema):
    expected = load_checkpoint(copy)["ema_state_dict" if ema else "state_dict"]
    changes = {"model.init_from": copy, "model.init_from_ema": ema, "model.optimizer.lr": 0}
    fit(tmp_path / "new", changes | {"trainer.max_steps": 1})
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    shutil.rmtree(copy)  # a resumed run no longer needs it
    fit(tmp_path / "new", changes | {"trainer.max_steps": 2})
    torch.testing.assert_close(dict(load_checkpoint(tmp_path / "new")["state_dict"]), expected, rtol=0, atol=0)


def test_lightning_opens_the_checkpoint(finished):
    module = DiffusionModule.load_from_checkpoint(finished / "checkpoints/iter_000000006.ckpt", weights_only=True)
    torch.testing.assert_close(dict(module.state_dict()), dict(load_checkpoint(finished)["state_dict"]))
    assert (
        module.objective.shift == 2 and module.configure_optimizers()["optimizer"].param_groups[0]["initial_lr"] == 3e-3
    )


def test_a_notebook_can_fit_again(tmp_path, finished):
    trainer, model, data = build("quickstart", options(tmp_path, {"trainer.max_steps": 3}))
    for steps in (3, 3, 6):
        trainer.fit_loop.epoch_loop.max_steps = steps
        trainer.fit(model, datamodule=data)
    assert_same_run(tmp_path, finished)


def test_a_run_on_s3(bucket, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (3, 6):
        fit(f"{bucket}/run", {"trainer.max_steps": steps, "checkpoint.keep": 1})
    assert_same_run(f"{bucket}/run", finished)
    names = [name for name in storage.list_names(f"{bucket}/run") if "before" not in name]
    assert names == ["checkpoints", "config.yaml", "held_out.txt", "job_env.yaml", "metrics.jsonl", "samples"]
    assert not list(tmp_path.iterdir())
