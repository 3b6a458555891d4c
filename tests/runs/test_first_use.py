"""What newcomers try first, from the shell and from Python."""

import os
import re
import signal
import threading

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import Callback, LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_cosmos import InputError, build
from lightning_cosmos.callbacks import checkpointer
from lightning_cosmos.checkpoints import load_checkpoint, saver
from lightning_cosmos.cli.main import main
from lightning_cosmos.diffusion import EDM
from lightning_cosmos.loggers import load_metrics
from tests.commands import REPOSITORY, arguments, column, fit, options
from tests.post_training import cosmos, write_footage

SHORT = {"trainer.max_steps": 2, "preview": None}


def test_the_manuals_own_config_trains_and_takes_a_rate_for_the_default_optimizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (text,) = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/configuration.md").read_text(), re.DOTALL)
    (tmp_path / "mine.yaml").write_text(text)
    write_footage(tmp_path / "clips")
    command = ["fit", "--config=mine.yaml", "--trainer.log_every_n_steps=1", "--trainer.accelerator=cpu"]
    cosmos(*command, "--trainer.max_steps=1")
    cosmos(*command, "--trainer.max_steps=2", "--model.optimizer.lr=0.003")
    assert column("runs/mine", "optim/lr_0") == {1: 1e-4, 2: 0.003}
    assert list(load_checkpoint("runs/mine")["optimizer_states"][0]["param_groups"][0]["betas"]) == [0.9, 0.99]


def test_a_cache_without_its_root_wins_over_the_demo_world(tmp_path, capsys):
    changes = SHORT | {"data.cache": tmp_path / "cache"}
    cosmos("prepare", *arguments(tmp_path / "run", changes | {"data.root": write_footage(tmp_path / "clips")})[1:])
    fit(tmp_path / "run", changes)
    assert "Data: 2 clips and 1 image to train on" in (printed := capsys.readouterr().out)
    assert "No caption for 1 of 3" in printed and not list(tmp_path.glob("run/shapes*"))


def test_a_run_finds_its_relative_data_from_another_directory(tmp_path, monkeypatch):
    write_footage(tmp_path / "project/clips")
    monkeypatch.chdir(tmp_path / "project")
    fit("runs/a", SHORT | {"data.root": "clips"})
    monkeypatch.chdir(tmp_path)
    os.rename("project", "moved")
    cosmos("validate", "moved/runs/a")
    cosmos("fit", "--config=moved/runs/a/config.yaml", "--trainer.max_steps=4")
    (row,) = load_metrics("moved/runs/a/metrics.eval.jsonl")
    assert row["val/loss"] == pytest.approx(column("moved/runs/a", "val/loss")[2])
    assert load_checkpoint("moved/runs/a")["global_step"] == 4


class Interrupting(Callback):
    def on_after_backward(self, *_):
        os.kill(os.getpid(), signal.SIGINT)


def test_a_second_ctrl_c_during_the_save_exits_with_130_after_it(tmp_path, monkeypatch, capsys):
    write, interrupted = saver.write_checkpoint, threading.Event()

    def held_back(*args):
        assert interrupted.wait(120)
        write(*args)

    def interrupt_once(trainer):
        if not interrupted.is_set():
            interrupted.set()
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(saver, "write_checkpoint", held_back)
    monkeypatch.setattr(checkpointer, "feed_watchdogs", interrupt_once)  # called while a save is awaited
    handler = signal.getsignal(signal.SIGINT)
    try:
        assert main(arguments(tmp_path, {"trainer.callbacks+": f"{__name__}.Interrupting"})) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert "Interrupted." in capsys.readouterr().err and load_checkpoint(tmp_path)["global_step"] == 1


def test_build_takes_objects(tmp_path):
    seen = []
    objects = {
        "trainer.callbacks": [LambdaCallback(on_train_end=lambda *_: seen.append("end")), "MemorySnapshot"],
        "trainer.logger": (csv := CSVLogger(tmp_path / "csv")),
        "model.objective": EDM(p_std=1.5),
        "model.optimizer": torch.optim.Adam,
        "--trainer.max_steps": np.int64(2),
    }
    trainer, model, data = build("quickstart", options(tmp_path, {"preview": None}) | objects)
    trainer.fit(model, datamodule=data)
    assert (seen, model.objective, type(trainer.optimizers[0])) == (["end"], EDM(p_std=1.5), torch.optim.Adam)
    assert csv in trainer.loggers and "MemorySnapshot" in [type(callback).__name__ for callback in trainer.callbacks]
    assert list(column(tmp_path, "train/loss")) == [2]
    with pytest.raises(InputError, match="model.net: a config cannot record Identity"):
        build("quickstart", {"model.net": torch.nn.Identity()})


def test_a_built_trainer_validates_its_run_and_says_that_it_has_finished(tmp_path, capsys):
    fit(tmp_path, SHORT)
    logged = column(tmp_path, "val/loss")
    trainer, model, data = build("quickstart", options(tmp_path, SHORT))
    (result,) = trainer.validate(model, datamodule=data, verbose=False)
    assert result["val/loss"] == pytest.approx(logged[2]) != logged[0]
    assert list(column(tmp_path / "metrics.eval.jsonl", "val/loss")) == [2] and column(tmp_path, "val/loss") == logged
    trainer.fit(model, datamodule=data)
    assert "already finished, at iteration 2. To go on, raise --trainer.max_steps" in capsys.readouterr().out
