"""The clock is one that the model advances, so nothing here depends on the machine's speed."""

import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_cosmos.callbacks import (
    EveryN,
    IterSpeed,
    LossRecord,
    PhaseTimer,
    StepProgressBar,
    iter_speed,
    progress_bar,
    timing,
)
from lightning_cosmos.callbacks.iter_speed import _known_peak
from tests.toy import Toy, make_trainer, toy_loader


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake = SimpleNamespace(perf_counter=lambda: clock.now, monotonic=lambda: clock.now, time=time.time)
    for module in (iter_speed, timing, progress_bar):
        monkeypatch.setattr(module, "time", fake)
    return clock


class Costly(Toy):
    tokens_per_batch = 40

    def __init__(self, clock):
        super().__init__()
        self.clock = clock

    def flops_per_batch(self, batch):
        return 100 * len(batch[0])

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.clock.now += 1 if self.training else 0
        return batch

    def forward(self, x):
        self.clock.now += 2 if self.training else 100
        return super().forward(x)

    def backward(self, loss):
        self.clock.now += 4
        loss.backward()

    def on_before_optimizer_step(self, optimizer):
        self.clock.now += 6

    def on_save_checkpoint(self, checkpoint):
        self.clock.now += 1000


def test_speed_and_phases_leave_out_validation_and_checkpoints(clock, tmp_path, capsys):
    speed = IterSpeed(4, hit_thres=2, save_dir=str(tmp_path), save_every_log_n=2, peak_flops=100)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=5)
    trainer = make_trainer(speed, PhaseTimer(4), saver, max_steps=8, accumulate_grad_batches=2, val_check_interval=12)
    trainer.fit(Costly(clock), toy_loader(128), toy_loader(8))
    steady = {"timer/iter_speed": 20, "throughput/samples_per_sec": 0.4, "throughput/tokens_per_sec": 4}
    steady |= {"timer/dataloader_train": 2, "timer/forward": 4, "timer/backward": 8, "timer/optimizer_step": 6}
    steady |= {"throughput/mfu": 0.4}
    assert trainer.logger.rows[4] == pytest.approx({**steady, "sample_counter": 32})
    # No hook follows Lightning's own save, so its pause takes in the loading of one batch.
    paused = {"timer/validation": 200, "timer/checkpoint": 1001, "timer/iter_speed": 19.75, "timer/forward": 4}
    assert {key: trainer.logger.rows[8][key] for key in paused} == pytest.approx(paused)
    assert [path.name for path in (tmp_path / "IterSpeed").iterdir()] == ["iter_000000008.yaml"]
    assert yaml.safe_load((tmp_path / "IterSpeed/iter_000000008.yaml").read_text()) == {
        "iter_speed": 19.75,
        "iteration": 8,
    }
    printed = capsys.readouterr().out
    assert printed.count("hit counter") == 2 and "Iteration 4: 20 s per iteration" in printed


class Fired(EveryN):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterations = []

    def every_n_impl(self, trainer, pl_module, outputs, batch, iteration):
        self.iterations.append(iteration)


def test_every_n_counts_optimizer_steps():
    callbacks = [Fired(3), Fired(3, run_at_start=True), Fired(3, step_size=2), Fired(0, run_at_start=True), Fired()]
    make_trainer(*callbacks, max_steps=7, accumulate_grad_batches=2).fit(Toy(), toy_loader())
    assert [callback.iterations for callback in callbacks] == [[3, 6], [1, 3, 6], [1, 6, 7], [], [2, 4, 6]]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_loss_and_time_left(clock, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "120")
    trainer = make_trainer(LossRecord(), StepProgressBar(), max_steps=10)
    trainer.fit(Costly(clock), toy_loader())
    printed = capsys.readouterr().out
    assert f"Step 10/10, train/loss {trainer.logger.rows[10]['train/loss']:.4g}, 0:00:00 left" in printed
    assert ("\x1b[" in printed) == terminal
    assert terminal or f"Step 3/10, train/loss {trainer.logger.rows[2]['train/loss']:.4g}, 0:01:31 left" in printed


def test_the_bar_moves_without_a_thread(clock, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "120")
    before, during = set(threading.enumerate()), set()
    watch = LambdaCallback(on_train_batch_end=lambda *_: during.update(threading.enumerate()))
    make_trainer(StepProgressBar(), watch, max_steps=3).fit(Costly(clock), toy_loader())
    assert during <= before
    assert re.findall(r"Step (\d)/3", capsys.readouterr().out)[:3] == ["1", "2", "3"]


@pytest.mark.parametrize(
    "name, precision, peak",
    [
        ("NVIDIA H200", "bf16-mixed", 989e12),
        ("NVIDIA H200 NVL", "bf16-true", 835e12),
        ("NVIDIA H200", "32-true", 67e12),
    ],
)
def test_mfu_uses_the_dense_peak_of_the_data_sheet(monkeypatch, name, precision, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("cuda")), precision=precision)
    assert _known_peak(trainer) == peak
