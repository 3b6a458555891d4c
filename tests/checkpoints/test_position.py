"""An ordinary epoch-based project resumes as if it had never stopped."""

import os
import signal
import warnings

import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_cosmos.callbacks import Checkpointer, LossRecord, Validation
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.loggers import JSONLLogger, load_metrics
from tests.checkpoints.test_checkpointer import At, saved
from tests.commands import on_ranks
from tests.toy import FailAt, Toy, flat_weights, make_trainer, toy_data, toy_loader

EPOCH = 5  # optimizer steps


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y


class Project(Toy):
    """Shuffling, augmentation, dropout, hooks that draw numbers, and a plateau schedule."""

    def __init__(self):
        super().__init__(lr=0.01, optimizer="AdamW")
        self.net.insert(1, torch.nn.Dropout(0.3))
        self.events = []

    def training_step(self, batch, batch_idx):
        self.events.append((self.current_epoch, batch_idx, batch[1].sum().item()))
        self.log("theirs", loss := super().training_step(batch, batch_idx))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0)

    def on_fit_start(self):
        torch.rand(1)

    on_train_start = on_fit_start

    def on_train_epoch_start(self):
        torch.rand(1)
        self.events.append("start")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "flat"}}


def train(run, *callbacks, model=None, every_n=1, workers=0, accumulate=1, saver=None, **options):
    model = model or Project()
    seed_everything(7, verbose=False)
    data = Jittered(*toy_data(2 * EPOCH * accumulate * options.get("devices", 1)))
    options = {"max_epochs": 4, "logger": JSONLLogger(run), "accumulate_grad_batches": accumulate, **options}
    trainer = make_trainer(saver or Checkpointer(every_n), *callbacks, default_root_dir=run, **options)
    loader = DataLoader(data, 2, shuffle=True, num_workers=workers)
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if saver is None else "ignore", "You're resuming")
        trainer.fit(model, loader, toy_loader(4), ckpt_path=find_checkpoint(run))
    return model


def batches(model):
    return [event for event in model.events if event != "start"]


def logged(run):
    return [{key: value for key, value in row.items() if key != "created_at"} for row in load_metrics(run)]


OPTIONS = [{}, {"accumulate": 2}, {"max_steps": 18}, {"workers": 1}, {"val_check_interval": 2}]
OPTIONS += [{"reload_dataloaders_every_n_epochs": 1}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_crashes_at_any_step(tmp_path, options):
    unbroken = train(tmp_path / "unbroken", **options)
    assert unbroken.trainer.optimizers[0].param_groups[0]["lr"] <= 0.0025
    for step in (2, 4, EPOCH, 6, 8, 2 * EPOCH, 3 * EPOCH, 16):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "run", FailAt(step), **options)
        assert saved(tmp_path / "run/checkpoints")[-1] == step
    resumed = train(tmp_path / "run", **options)
    assert batches(resumed) == batches(unbroken)[16 * options.get("accumulate", 1) :]
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")


@pytest.mark.parametrize("limit, values", [("max_epochs", (1, 2, 4)), ("max_steps", (3, EPOCH, 7, 8, 4 * EPOCH))])
def test_a_finished_run_is_extended(tmp_path, limit, values):
    unbroken = train(tmp_path / "unbroken", Validation(0, on_start=True))
    parts = [train(tmp_path / "run", Validation(0, on_start=True), every_n=0, **{limit: value}) for value in values]
    assert [event for part in parts for event in part.events] == unbroken.events
    assert torch.equal(flat_weights(parts[-1]), flat_weights(unbroken))


@pytest.mark.parametrize("step", [3, EPOCH])
def test_after_a_signal_each_sample_still_comes_once_an_epoch(tmp_path, step):
    with pytest.raises(SystemExit):
        train(tmp_path, At({step - 1: lambda: os.kill(os.getpid(), signal.SIGTERM)}), model=(first := Project()))
    events = first.events + train(tmp_path).events
    epochs = [[event[2] for event in events if event[0] == epoch] for epoch in range(4)]
    assert events.count("start") == 4 and len(set(map(tuple, epochs))) == 4
    assert [sum(epoch) for epoch in epochs] == pytest.approx([toy_data(2 * EPOCH)[1].sum().item()] * 4, abs=1e-4)


def test_a_save_on_an_epochs_last_batch_includes_its_validation(tmp_path):
    def callbacks():
        return EarlyStopping("flat", patience=2), ModelCheckpoint(tmp_path / "best", monitor="flat")

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, *callbacks(), FailAt(2 * EPOCH + 1), every_n=EPOCH)
    assert train(tmp_path, *callbacks(), every_n=EPOCH).trainer.global_step == 3 * EPOCH
    assert os.listdir(tmp_path / "best") == [f"epoch=0-step={EPOCH}.ckpt"]


def test_a_validation_that_fails_does_not_cost_the_epochs_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, LambdaCallback(on_validation_start=lambda *_: 1 / 0), every_n=EPOCH)
    assert saved(tmp_path / "checkpoints") == [EPOCH]


def test_another_callbacks_epoch_start_is_not_applied_twice(tmp_path):
    def halve(trainer, module):
        trainer.optimizers[0].param_groups[0]["weight_decay"] /= 2

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, LambdaCallback(on_train_epoch_start=halve), FailAt(EPOCH))
    resumed = train(tmp_path, LambdaCallback(on_train_epoch_start=halve))
    assert resumed.trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.01 / 2**4


def test_a_plateau_schedule_finds_its_metric_with_no_validation_left_in_the_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, FailAt(4), val_check_interval=3)
    rates = [
        train(run, val_check_interval=3).trainer.optimizers[0].param_groups[0]["lr"]
        for run in (tmp_path, tmp_path / "unbroken")
    ]
    assert rates == [0.01 / 8] * 2


class TwoAtATime(Toy):
    """Two batches and two optimizer steps in each of Lightning's batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.events = False, []

    def training_step(self, dataloader_iter):
        for _ in range(2):
            batch = next(dataloader_iter)[0]
            self.events.append(batch[1].sum().item())
            self.manual_backward(Toy.training_step(self, batch, 0))
            self.optimizers().step()

    def validation_step(self, batch, batch_idx):
        pass


def test_a_step_that_takes_two_batches_and_jumps_over_the_limit(tmp_path):
    unbroken = train(tmp_path / "unbroken", model=TwoAtATime(), max_steps=4)
    parts = [train(tmp_path / "run", model=TwoAtATime(), every_n=0, max_steps=steps) for steps in (1, 4)]
    assert [len(part.events) for part in parts] == [2, 2] and parts[0].events + parts[1].events == unbroken.events


def test_an_epoch_that_a_validation_ended_is_followed_by_a_whole_one(tmp_path):
    assert train(tmp_path, EarlyStopping("flat", patience=1), every_n=0, val_check_interval=2).global_step == 4
    assert [event[:2] for event in batches(train(tmp_path, max_epochs=2))] == [(1, index) for index in range(EPOCH)]


class KeepsItsOwnPlace(LightningDataModule):
    def train_dataloader(self):
        return toy_loader()

    def state_dict(self):
        return {"position": 0}


def test_those_that_keep_their_own_place_are_left_alone(tmp_path, capsys):
    for steps in (2, 4):
        train(tmp_path / "off", saver=Checkpointer(skip_trained_batches=False), max_steps=steps)
        trainer = make_trainer(Checkpointer(), default_root_dir=tmp_path / "own", max_steps=steps)
        trainer.fit(Toy(), KeepsItsOwnPlace(), ckpt_path=find_checkpoint(tmp_path / "own"))
    assert "Reading past" not in capsys.readouterr().out
    for steps in (2, 4):
        train(tmp_path / "on", max_steps=steps)
    assert "Reading past the 2 batch" in capsys.readouterr().out


def on_two_ranks(folder):
    options = {"strategy": "ddp", "devices": 2, "workers": 1}
    unbroken = train(f"{folder}/unbroken", LossRecord(), **options)
    parts = [train(f"{folder}/run", LossRecord(), max_steps=steps, **options) for steps in (7, 10, 4 * EPOCH)]
    assert [event for part in parts for event in part.events] == unbroken.events
    torch.testing.assert_close(flat_weights(parts[-1]), flat_weights(unbroken))


@pytest.mark.slow
def test_a_distributed_sampler_goes_on_in_its_epoch(tmp_path):
    on_ranks(2, on_two_ranks, tmp_path)


class NoisyValidation(Project):
    mishap = None

    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0)
        torch.rand(1)
        if self.mishap and self.global_step == self.mishap[0]:
            self.mishap[1]()


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("step", [3, EPOCH])
@pytest.mark.parametrize("other_ema", [False, True])
@pytest.mark.parametrize("action, error", [(terminate, SystemExit), (lambda: 1 / 0, ZeroDivisionError)])
def test_a_stop_during_a_validation_changes_nothing(tmp_path, step, other_ema, action, error):
    """Step 3 has the callback's validation, and the others Lightning's."""

    def run(folder, mishap=None):
        (model := NoisyValidation()).mishap = mishap
        callbacks = [Validation(3), *([EMAWeightAveraging(decay=0.9)] if other_ema else [])]
        return train(tmp_path / folder, *callbacks, model=model, every_n=2)

    with pytest.raises(error):
        run("run", (step, action))
    if step == 3:
        assert saved(tmp_path / "run/checkpoints")[-1] == (2 if other_ema and action is not terminate else 3)
    assert torch.equal(flat_weights(run("run")), flat_weights(run("unbroken")))


def validate_uneven_shards(folder):
    class Shard(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(list(toy_loader().dataset)[: 2 + 3 * int(os.environ["LOCAL_RANK"])])

    options = {"max_steps": 4, "devices": 2, "strategy": "ddp", "limit_val_batches": 100, "default_root_dir": folder}
    trainer = make_trainer(Validation(2), Checkpointer(), **options)
    trainer.fit(Toy(), toy_loader(), DataLoader(Shard()))


@pytest.mark.slow
def test_ranks_may_validate_different_numbers_of_batches(tmp_path):
    on_ranks(2, validate_uneven_shards, tmp_path)
    assert saved(tmp_path / "checkpoints") == [4]
