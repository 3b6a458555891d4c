"""A run that must stop while its model is healthy saves first, and resumes as if it had never stopped."""

import multiprocessing
import os
import shutil
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from lightning_cosmos import build, storage
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import SampleSource, StreamDataModule
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.errors import RunError
from tests.commands import arguments, assert_same_run, column, cosmos, fit, options
from tests.toy import Toy, make_trainer


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    write_world(str(folder := tmp_path_factory.mktemp("data") / "clips"), 40, 3)
    return folder


def settings(root):
    data = {"data.root": str(root), "data.frame_cache_mb": 0, "data.val_fraction": 0.4, "data.max_val_files": 8}
    return {**data, "trainer.max_steps": 12, "checkpoint.every_n": 0, "preview.every_n": 3, "preview.steps": 4}


@pytest.fixture(scope="module")
def unbroken(clips, tmp_path_factory):
    fit(run := tmp_path_factory.mktemp("unbroken"), settings(clips))
    return run


class Mishap(Callback):
    """Once, in the middle of a step."""

    def __init__(self, step: int, kind: str):
        self.step, self.kind = step, kind

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step != self.step or not trainer.is_global_zero:
            return
        if self.kind == "worker":
            workers = [child for child in multiprocessing.active_children() if child.daemon]
            os.kill(workers[-1].pid, signal.SIGKILL)
        elif not os.path.exists(f"{trainer.datamodule.root}.away"):
            os.rename(root := trainer.datamodule.root, f"{root}.away")
            if self.kind == "unmounted":
                os.mkdir(root)


def mishap(step, kind):
    return {"trainer.callbacks+": {"class_path": f"{__name__}.Mishap", "init_args": {"step": step, "kind": kind}}}


@pytest.mark.parametrize("step, kind", [(1, "removed"), (2, "unmounted"), (7, "unmounted")])
def test_the_data_folder_goes_away(tmp_path, clips, unbroken, capsys, step, kind):
    root, run = shutil.copytree(clips, tmp_path / "clips"), tmp_path / "run"
    assert main(arguments(run, settings(root) | mishap(step, kind))) == 1
    assert f"The data in {root} is gone. Mount or restore it" in capsys.readouterr().err
    assert load_checkpoint(run)["global_step"] > step
    os.replace(f"{root}.away", root)
    fit(run, settings(root))
    assert_same_run(run, unbroken)


def test_a_loader_worker_is_killed(tmp_path, clips, unbroken, capsys):
    assert main(arguments(tmp_path, settings(clips) | {"data.num_workers": 1} | mishap(1, "worker"))) == 1
    message = capsys.readouterr().err
    assert "lower --data.num_workers" in message and "Traceback" not in message
    assert load_checkpoint(tmp_path)["global_step"] > 1
    fit(tmp_path, settings(clips))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("layout, kind", [("ddp", "worker"), ("fsdp", "unmounted")])
def test_all_ranks_save_when_one_loses_its_data(tmp_path, clips, unbroken, layout, kind):
    root, run = shutil.copytree(clips, tmp_path / "clips"), tmp_path / "run"
    output = cosmos(arguments(run, settings(root) | {"data.num_workers": 1} | mishap(1, kind), layout), code=1)
    assert output.count("Error: ") == 1 and "Traceback" not in output, output
    assert load_checkpoint(run)["global_step"] > 1
    if kind == "unmounted":
        os.replace(f"{root}.away", root)
    fit(run, settings(root))
    assert_same_run(run, unbroken, 1e-4)


@pytest.mark.parametrize("batch", [0, 1])
def test_a_signal_cuts_a_validation_short_and_the_next_start_redoes_it(tmp_path, clips, unbroken, batch):
    def on_batch(trainer, module, _, number):
        if trainer.global_step == 6:
            seen.append(number)
            if number == batch:
                os.kill(os.getpid(), signal.SIGTERM)

    seen, stopper = [], LambdaCallback(on_validation_batch_start=on_batch)
    trainer, model, data = build("quickstart", options(tmp_path, settings(clips) | {"trainer.callbacks": stopper}))
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(model, datamodule=data)
    assert seen[-1] == batch < sum(trainer.num_val_batches) - 1
    assert load_checkpoint(tmp_path)["global_step"] == 6 and 6 not in column(tmp_path, "val/loss")
    fit(tmp_path, settings(clips))
    assert_same_run(tmp_path, unbroken)
    assert previews(tmp_path) == previews(unbroken)


def previews(run):
    return {file.name: file.read_bytes() for file in (run / "samples").iterdir()}


def test_a_signal_cuts_a_preview_short_and_the_next_start_redoes_it(tmp_path, clips, unbroken):
    def on_forward(*_):
        if trainer.global_step == 6 and trainer.training and not model.training:
            calls.append(calls or os.kill(os.getpid(), signal.SIGTERM))

    calls, (trainer, model, data) = [], build("quickstart", options(tmp_path, settings(clips)))
    model.net.register_forward_hook(on_forward)
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(model, datamodule=data)
    assert len(calls) == 2  # the two branches of one guided step
    assert load_checkpoint(tmp_path)["global_step"] == 6
    fit(tmp_path, settings(clips))
    assert_same_run(tmp_path, unbroken)
    assert previews(tmp_path) == previews(unbroken)


def test_a_validation_that_fails_costs_no_step(tmp_path, clips, unbroken):
    def fail(trainer, *_):
        if trainer.global_step == 9:
            raise RunError("on purpose")

    failing = LambdaCallback(on_validation_batch_start=fail)
    trainer, model, data = build("quickstart", options(tmp_path, settings(clips) | {"trainer.callbacks": failing}))
    with pytest.raises(RunError, match="on purpose"):
        trainer.fit(model, datamodule=data)
    assert load_checkpoint(tmp_path)["global_step"] == 9
    fit(tmp_path, settings(clips))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("change", [{"data.root": "nowhere"}, {"data.height": 7}, {"model.pretrained": "nowhere"}])
def test_a_failed_start_leaves_nothing_behind(tmp_path, change):
    assert main(arguments(tmp_path / "runs/a", change)) == 2
    assert os.listdir(tmp_path) == []


def test_a_failed_start_removes_only_what_it_wrote(tmp_path, bucket):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "metrics.jsonl").write_text('{"global_step": 0}\n')
    for run in (tmp_path, f"{bucket}/run"):
        assert main(arguments(run, {"data.root": "nowhere"})) == 2
    assert sorted(name for name in os.listdir(tmp_path) if name[0] != ".") == ["metrics.jsonl", "notes.txt"]
    assert storage.list_names(f"{bucket}/run") == []


@pytest.mark.slow
def test_ranks_that_fail_alike_say_so_once_in_every_start(tmp_path):
    for _ in range(2):
        output = cosmos(arguments(tmp_path / "run", {"data.root": "nowhere"}, "ddp"), code=2)
        assert output.count("Error: ") == 1 and "nowhere" in output, output


def test_control_characters_in_a_path_are_never_printed_raw(tmp_path, capsys):
    run = tmp_path / "a\x1b[31m\x07b"
    fit(run, {"trainer.max_steps": 1})
    assert main(["export", str(run), f"{run}/export"]) == 0
    assert main(["sample", str(run), "--steps=1", f"--out={run}/a.gif"]) == 0
    assert main(["sample", f"{run}/missing"]) == 2
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and "\x07" not in printed and printed.count(r"a\x1b[31m\x07b") >= 5


def test_a_source_of_ones_own_that_goes_away_before_the_first_save(tmp_path):
    class Source(SampleSource):
        def __len__(self):
            return 8

        def load(self, index, seed):
            if trainer.global_step > 3:
                raise RunError("the store is gone")
            return {"x": torch.ones(4)}

    class Model(Toy):
        def training_step(self, batch, batch_idx):
            return self(batch["x"]).sum()

    trainer = make_trainer(Checkpointer(), max_steps=20, limit_val_batches=0, default_root_dir=tmp_path)
    with pytest.raises(RunError, match="the store is gone"):
        trainer.fit(Model(), StreamDataModule(Source()))
    assert load_checkpoint(tmp_path)["global_step"] == trainer.global_step > 3
