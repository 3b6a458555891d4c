"""Lightning's own flags and callbacks, and users' own modules, under `cosmos fit`."""

import shutil

import pytest
import torch
from lightning.pytorch import Callback

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.modules import DiffusionModule
from tests.commands import arguments, assert_same_run, column, fit


def added(name, **init_args):
    return {"trainer.callbacks+": {"class_path": name, "init_args": init_args}}


def test_early_stopping_acts_after_a_validation(tmp_path):
    fit(tmp_path, added("EarlyStopping", monitor="val/loss", patience=1, min_delta=100.0))
    assert load_checkpoint(tmp_path)["global_step"] == 3


def test_model_checkpoint_keeps_the_best(tmp_path):
    fit(tmp_path, added("ModelCheckpoint", monitor="val/loss", mode="max", dirpath=str(tmp_path / "best")))
    assert storage.list_names(tmp_path / "best") == ["epoch=0-step=3.ckpt"]


def test_an_added_clipper_replaces_the_standard_one(tmp_path):
    fit(tmp_path / "added", added("GradClip", clip_norm=10.0))
    fit(tmp_path / "set", {"grad_clip.clip_norm": 10.0})
    assert_same_run(tmp_path / "added", tmp_path / "set")


class OutOfTime(Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        trainer.should_stop |= batch_idx == 4


def test_a_stop_inside_an_accumulation_window_waits_for_its_end(tmp_path):
    changes = {"trainer.accumulate_grad_batches": 2}
    fit(tmp_path / "unbroken", changes)
    fit(tmp_path / "run", changes | added(f"{__name__}.OutOfTime"))
    assert load_checkpoint(tmp_path / "run")["global_step"] == 3
    fit(tmp_path / "run", changes)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


class Mine(DiffusionModule):
    def __init__(self, rate: float = 0.01, **kwargs):
        super().__init__(**kwargs)
        self.rate = rate

    def loss(self, batch):
        self.log("mine/train" if self.training else "mine/val", 1.0, batch_size=1)
        return super().loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.rate)


def test_a_module_with_its_own_logging_and_optimizer(tmp_path, capsys):
    mine = {"model": f"{__name__}.Mine", "data.image_fraction": 0, "trainer.max_steps": 9}
    fit(tmp_path, mine)
    assert column(tmp_path, "mine/val").keys() == column(tmp_path, "val/loss").keys()
    epochs = list(column(tmp_path, "epoch").values())
    assert epochs == sorted(epochs) and epochs[-1] == 2
    assert main(arguments(tmp_path, mine | {"model.rate": 0.5, "trainer.max_steps": 12})) == 2
    assert "--model.rate changed" in capsys.readouterr().err


def test_weights_that_are_not_finite_fail_the_run(tmp_path, capsys):
    assert main(arguments(tmp_path, {"grad_clip": None, "model.optimizer.lr": 1e30})) == 1
    assert "no longer finite" in capsys.readouterr().err and not storage.list_names(tmp_path / "checkpoints")


def test_a_moved_run_resumes_where_it_is_now(tmp_path):
    fit(f"file://{tmp_path}/old", {"trainer.max_steps": 2})
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert main(["fit", f"--config={tmp_path}/new/config.yaml", "--trainer.max_steps=4"]) == 0
    assert list(column(tmp_path / "new", "train/loss")) == [2, 4] and not (tmp_path / "old").exists()


@pytest.mark.parametrize("change", [{"data.root": "typo"}, {"checkpoint.dirpath": "elsewhere"}])
def test_a_start_that_fails_leaves_the_run_as_it_was(tmp_path, change, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(run := tmp_path / "run", {"trainer.max_steps": 2})
    before = [(run / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")]
    assert main(arguments(run, change)) == 2
    assert [(run / name).read_bytes() for name in ("config.yaml", "metrics.jsonl")] == before
