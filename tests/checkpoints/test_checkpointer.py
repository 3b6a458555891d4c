"""Checkpointer in a stranger's project, and the faults that it must survive."""

import math
import os
import resource
import signal
import threading

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_cosmos import storage
from lightning_cosmos.callbacks import Checkpointer, DivergenceGuard, GradClip, LossRecord, Validation
from lightning_cosmos.checkpoints import find_checkpoint, load_checkpoint, saver
from lightning_cosmos.checkpoints.find import fallback_for
from lightning_cosmos.errors import RunError
from lightning_cosmos.loggers import JSONLLogger
from tests.checkpoints.test_files import flip
from tests.storage.stores import unreliable_store
from tests.toy import Batches, Scripted, Toy, flat_weights, make_trainer, scripted, toy_data, toy_loader


def saved(folder):
    return [int(name[5:14]) for name in storage.list_names(folder) if name.startswith("iter_")]


class At(Callback):
    """Calls `actions[n]` in the middle of update n + 1."""

    def __init__(self, actions):
        self.actions = actions

    def on_before_backward(self, trainer, pl_module, loss):
        self.actions.pop(trainer.global_step, lambda: None)()


def train(run, checkpointer, *others, steps=7, model=None, **options):
    trainer = make_trainer(checkpointer, *others, max_steps=steps, default_root_dir=run, **options)
    same_batch = Batches([toy_data(4)] * 100)
    trainer.fit(model or Toy(), same_batch, ckpt_path=find_checkpoint(run, fallback_dir=checkpointer.fallback_dir))
    return trainer


def test_it_saves_prunes_and_clears_debris(tmp_path):
    folder = tmp_path / "checkpoints"
    for debris in ("iter_000000001.ckpt.0a1b2c3d.partial", "iter_000000009/shard_00000.ckpt", "notes.txt"):
        storage.write_bytes(folder / debris, b"x")
    train(tmp_path, Checkpointer(2, keep=2), accumulate_grad_batches=3)
    assert storage.list_names(folder) == ["iter_000000006.ckpt", "iter_000000007.ckpt", "notes.txt"]


def test_a_killed_upload_is_cleared_on_s3(bucket):
    import boto3

    client, name = boto3.client("s3"), bucket.removeprefix("s3://")
    for key in ("checkpoints/iter_000000001.ckpt", "someone/elses"):
        client.create_multipart_upload(Bucket=name, Key=key)
    train(bucket, Checkpointer(0))
    assert [upload["Key"] for upload in client.list_multipart_uploads(Bucket=name)["Uploads"]] == ["someone/elses"]


def test_training_goes_on_during_a_save_which_keeps_its_own_step(tmp_path, monkeypatch):
    write, go_on, in_flight, seen = saver.write_checkpoint, threading.Event(), [], {}

    def held_back(share, path, *rest):
        in_flight.append(path)
        assert len(in_flight) == 1 and go_on.wait(60)
        seen[path[-6]] = saved(tmp_path / "checkpoints")
        write(share, path, *rest)
        seen[path[-6], "weights"] = torch.load(path)["state_dict"]
        in_flight.pop()

    monkeypatch.setattr(saver, "write_checkpoint", held_back)
    train(tmp_path, Checkpointer(2, keep=1), At({3: go_on.set}), steps=6)
    assert (seen["4"], seen["6"], saved(tmp_path / "checkpoints")) == ([2], [4], [6])
    at_two = Toy()
    make_trainer(max_steps=2).fit(at_two, Batches([toy_data(4)] * 2))
    torch.testing.assert_close(dict(seen["2", "weights"]), dict(at_two.state_dict()), rtol=0, atol=0)


def test_dropout_resumes_exactly_past_a_damaged_checkpoint(tmp_path):
    def noisy():
        model = Toy(optimizer="AdamW")
        model.net.insert(1, torch.nn.Dropout(0.5))
        return model

    train(tmp_path / "a", Checkpointer(2), model=(unbroken := noisy()))
    train(tmp_path / "b", Checkpointer(2), model=noisy(), steps=5)
    flip(tmp_path / "b/checkpoints/iter_000000005.ckpt")
    train(tmp_path / "b", Checkpointer(2), model=(resumed := noisy()))
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))
    assert saved(tmp_path / "b/checkpoints") == [4, 6, 7]


def test_forgetting_to_resume_is_refused(tmp_path):
    train(tmp_path, Checkpointer(2))
    with pytest.raises(RunError, match="ahead of this run"):
        make_trainer(Checkpointer(2), default_root_dir=tmp_path).fit(Toy(), toy_loader())
    assert saved(tmp_path / "checkpoints") == [4, 6, 7]


@pytest.mark.parametrize("mode", ["deny", "gone", "frozen"])
def test_a_failing_store_costs_no_checkpoint(bucket, tmp_path, capsys, mode):
    def checkpointer(timeout):
        return Checkpointer(2, keep=1, fallback_dir=str(tmp_path), timeout=timeout)

    train(bucket, checkpointer(60), steps=2)
    with unreliable_store() as store, pytest.raises(RunError, match="final state is not stored where asked.*kept in"):
        train(bucket, checkpointer(4), At({2: lambda: setattr(store, "mode", mode)}), steps=5)
    assert "Checkpoint 4 could NOT be written" in capsys.readouterr().err
    assert (saved(f"{bucket}/checkpoints"), saved(fallback_for(f"{bucket}/checkpoints", tmp_path))) == ([2], [5])

    train(bucket, checkpointer(60), steps=5)  # nothing is left to train, but the checkpoint goes home
    assert (load_checkpoint(bucket)["global_step"], saved(fallback_for(f"{bucket}/checkpoints", tmp_path))) == (5, [])


def test_a_short_outage_is_retried(bucket, tmp_path):
    with unreliable_store() as store:

        def outage():
            store.mode = "deny"
            threading.Timer(1.0, setattr, (store, "mode", "ok")).start()

        train(bucket, Checkpointer(0, fallback_dir=str(tmp_path)), At({1: outage}), steps=2)
    assert (saved(f"{bucket}/checkpoints"), saved(fallback_for(f"{bucket}/checkpoints", tmp_path))) == ([2], [])


def test_a_full_disk_fails_the_run_and_keeps_the_old_checkpoint(tmp_path):
    train(tmp_path, Checkpointer(keep=1), steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # writes past it fail, as on a full disk
    try:
        with pytest.raises(RunError, match="File too large.* nor to "):
            train(tmp_path, Checkpointer(keep=1, timeout=3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert storage.list_names(tmp_path / "checkpoints") == ["iter_000000002.ckpt"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_finishes_the_step_saves_and_exits(tmp_path, number):
    with pytest.raises(SystemExit) as stop:
        train(tmp_path, Checkpointer(100), At({3: lambda: os.kill(os.getpid(), number)}), accumulate_grad_batches=3)
    assert stop.value.code == 128 + number and saved(tmp_path / "checkpoints") == [4]


def test_slurm_requeues_after_the_save(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" $(ls {tmp_path}/checkpoints) > {tmp_path}/called\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with pytest.raises(SystemExit):
        train(
            tmp_path, Checkpointer(), At({1: lambda: os.kill(os.getpid(), signal.SIGUSR1)}), plugins=SLURMEnvironment()
        )
    assert (tmp_path / "called").read_text() == "requeue 77 iter_000000002.ckpt\n"


def guarded(tmp_path):
    callbacks = (GradClip(), LossRecord(), DivergenceGuard(5), Checkpointer(2, keep=1))
    return make_trainer(*callbacks, default_root_dir=tmp_path, log_every_n_steps=12)


def test_isolated_nan_steps_are_counted_and_harmless(tmp_path):
    model, trainer = Scripted(), guarded(tmp_path)
    trainer.fit(model, scripted(*[("video", 1, math.nan, math.nan), ("video", 1, 1)] * 6))
    assert model.weight.item() == pytest.approx(-6, rel=1e-4)
    assert (
        trainer.logger.rows[12]["train/unstable_count"]
        == trainer.logger.rows[12]["clip_grad_norm/nonfinite_steps"]
        == 6
    )


@pytest.mark.parametrize("bad", [("video", 1, math.nan, 1), ("video", 1, 1, math.inf)])
def test_a_streak_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, bad):
    with pytest.raises(RunError, match="5 unstable steps in a row.*from iteration 4"):
        guarded(tmp_path).fit(Scripted(), scripted(*[("video", 1, 1)] * 3, *[bad] * 20))
    assert saved(tmp_path / "checkpoints") == [2]


def test_a_refused_start_leaves_the_metrics_alone(tmp_path):
    def trainer():
        callbacks = (Validation(2, on_start=True), LossRecord(), Checkpointer(2))
        return make_trainer(*callbacks, logger=JSONLLogger(tmp_path), default_root_dir=tmp_path, max_steps=4)

    trainer().fit(Toy(), toy_loader(), toy_loader(8))
    before = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(RunError, match="ahead of this run"):
        trainer().fit(Toy(), toy_loader(), toy_loader(8))
    assert [file.read_bytes() for file in tmp_path.glob("metrics*")] == [before]


@pytest.mark.parametrize("monitored", [False, True])
def test_best_is_the_monitors_choice_or_else_the_newest(tmp_path, monitored):
    others = [ModelCheckpoint(tmp_path / "best", monitor="val/loss", mode="max")] if monitored else []
    trainer = make_trainer(Checkpointer(3), LossRecord(), *others, default_root_dir=tmp_path, max_epochs=2)
    trainer.fit(Toy(), toy_loader(8), toy_loader(8))
    trainer.validate(dataloaders=toy_loader(8), ckpt_path="best")
    expected = "best/epoch=0-step=2.ckpt" if monitored else "checkpoints/iter_000000004.ckpt"
    assert trainer.ckpt_path == str(tmp_path / expected)
