"""What is held out stays held out, and every score says what it is of."""

import os
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_cosmos import build
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import JSONLLogger, load_metrics
from lightning_cosmos.modules import DiffusionModule
from tests.commands import arguments, column, fit, options
from tests.media.clips import numbered, write_clip
from tests.toy import Batches, Toy, make_trainer, toy_loader

SPLIT = {"data.val_fraction": 0.25, "data.max_val_files": 5, "preview": None}


def add_clips(root, numbers):
    root.mkdir(exist_ok=True)
    for number in numbers:
        write_clip(root / f"{number}.mp4", numbered(60, 16, 16)[number : number + 3 + number % 2 * 2])


def train(run, root, steps, changes=None):
    """The files that were trained on, and those that were validated."""
    trained, validated = set(), set()
    watcher = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, _: trained.update(batch["sample_path"]),
        on_validation_batch_start=lambda trainer, module, batch, _: validated.update(batch["sample_path"]),
    )
    given = {"data.root": str(root), "trainer.max_steps": steps, "trainer.callbacks": watcher, "data.batch_size": 24}
    trainer, model, data = build("quickstart", options(run, SPLIT | given | (changes or {})))
    trainer.fit(model, datamodule=data)
    return trained, validated


def test_the_held_out_set_stays_whatever_happens_to_the_folder_or_the_options(tmp_path, capsys):
    root, run = tmp_path / "clips", tmp_path / "run"
    add_clips(root, range(20))
    trained, held = train(run, root, 3)
    assert len(held) == 5 and len(trained) == 15 and not trained & held
    assert set((run / "held_out.txt").read_text().split()) == held

    add_clips(root, range(20, 40))
    assert train(tmp_path / "new", root, 3)[1] != held
    assert train(run, root, 6) == (set(os.listdir(root)) - held, held)

    long_enough = {name for name in os.listdir(root) if int(name[:-4]) % 2}
    assert train(run, root, 9, {"data.num_frames": 5}) == (long_enough - held, long_enough & held)

    assert train(run, root, 12, {"data.val_fraction": 0.0})[1] == held
    assert "apply to new runs only" in capsys.readouterr().err

    (root / "moved").mkdir()
    for name in held:
        shutil.move(root / name, root / "moved")
    trained, validated = train(run, root, 15)
    assert validated == {f"moved/{name}" for name in held} and len(trained) == 35 and not trained & validated


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    fit(run := tmp_path_factory.mktemp("run"), SPLIT)
    return run


def test_each_validation_adds_a_row_that_names_its_weights_and_data(run, tmp_path, capsys):
    add_clips(tmp_path / "other", range(3))
    earlier = f"{run}/checkpoints/iter_000000004.ckpt"
    for extra in ([], ["--no-ema"], ["--ema=null"], [f"--data.root={tmp_path}/other"], [f"--ckpt_path={earlier}"]):
        assert main(["validate", str(run), *extra]) == 0
    assert "may have trained" not in capsys.readouterr().err
    older, ema, plain, same, other = load_metrics(run / "metrics.eval.jsonl")
    assert ema["val/loss"] == column(run, "val/loss")[6] != plain["val/loss"] == same["val/loss"]
    assert [row["weights"] for row in (ema, plain, same)] == ["ema", "plain", "plain"]
    assert (ema["checkpoint"], older["checkpoint"]) == (earlier.replace("4.ckpt", "6.ckpt"), earlier)
    assert (ema["data"], other["data"], other["samples"]) == (f"{run}/shapes-20x3", f"{tmp_path}/other", 3)


def test_scoring_more_than_was_held_out_is_a_warning(run, tmp_path, capsys):
    given = [f"--ckpt_path={run}/checkpoints", "--data.val_fraction=0.6", "--data.max_val_files=20"]
    assert main(["validate", *arguments(tmp_path, SPLIT)[1:], *given]) == 0
    assert "may have trained on them" in capsys.readouterr().err


def test_evaluations_in_any_project_keep_each_others_rows(tmp_path):
    class Scored(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("size", float(len(batch[0])))

    for size in (4, 8):
        make_trainer(logger=JSONLLogger(tmp_path)).validate(Scored(), toy_loader(8, size), verbose=False)
    assert [row["size"] for row in load_metrics(tmp_path / "metrics.eval.jsonl")] == [4, 8]


class OwnValidation(DiffusionModule):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.losses.append(self.loss(batch)["loss"].item())


def test_a_subclass_on_its_own_loaders_gets_new_noise_for_each_batch_and_the_same_each_time(tmp_path):
    model = build("quickstart", options(tmp_path, {"model": OwnValidation})).model
    batches, model.losses = Batches([{"video": torch.zeros(1, 3, 3, 8, 8, dtype=torch.uint8)}] * 2), []
    for _ in range(2):
        make_trainer().validate(model, [batches, batches], verbose=False)
    assert len(set(model.losses)) == 4 and model.losses[:4] == model.losses[4:]


def test_wholly_new_data_gets_a_held_out_set_of_its_own(tmp_path, capsys):
    add_clips(tmp_path / "old", range(8))
    add_clips(tmp_path / "new", range(8, 16))
    train(tmp_path / "run", tmp_path / "old", 3)
    trained, held = train(tmp_path / "run", tmp_path / "new", 6)
    assert (len(trained), len(held), trained & held) == (6, 2, set())
    assert "so 2 are from now on" in capsys.readouterr().err
