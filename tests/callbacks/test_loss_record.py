import json
import math

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_cosmos import storage
from lightning_cosmos.callbacks import Checkpointer, LossRecord, Validation
from lightning_cosmos.callbacks.window import Total, Window
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.contracts import Mean
from lightning_cosmos.errors import InputError
from tests.callbacks.test_grad_clip import TwoPlayers
from tests.commands import on_ranks
from tests.toy import Batches, Rows, Scripted, Toy, make_trainer, scripted, toy_loader


def test_the_mean_is_over_all_samples_of_all_micro_batches():
    batches = scripted(("images", 1, 1), ("images", 3, 5), ("video", 2, 10), ("other", 2, 2))
    trainer = make_trainer(LossRecord(), accumulate_grad_batches=2, logger=[Rows(), Rows()])
    trainer.fit(Scripted(), batches)
    means = {"loss": 5, "image_loss": 4, "video_loss": 10}
    expected = {f"train/{key}": value for key, value in means.items()}
    expected |= {f"train/{key.replace('loss', 'edm_loss')}": value / 10 for key, value in means.items()}
    expected |= {f"train/{kind}unstable_count": 0 for kind in ("", "img_", "video_")}
    for logger in trainer.loggers:
        assert logger.rows == {2: pytest.approx({**expected, "iteration": 2, "sample_counter": 8, "epoch": 0})}


def test_an_absent_modality_is_left_out():
    trainer = make_trainer(LossRecord())
    trainer.fit(Scripted(), scripted(*[("video", 3, 1)] * 2, *[("images", 5, 2)] * 2))
    assert trainer.logger.column("train/video_loss") == {2: 1}
    assert trainer.logger.column("train/image_loss") == {4: 2}
    assert trainer.logger.column("sample_counter") == {2: 6, 4: 16}


def test_unstable_losses_are_counted_and_reported_once(capsys):
    batches = scripted(("video", 1, 3), ("video", 1, math.nan), ("images", 1, math.inf), ("images", 1, math.inf))
    trainer = make_trainer(LossRecord(2), LossRecord())
    trainer.fit(Scripted(), batches)
    rows = trainer.logger.rows
    assert (rows[2]["train/loss"], rows[2]["train/video_unstable_count"], rows[2]["train/unstable_count"]) == (3, 1, 1)
    assert "train/loss" not in rows[4] and rows[4]["train/img_unstable_count"] == 2
    assert (rows[4]["train@2/loss"], rows[4]["train@2/unstable_count"]) == (3, 3)
    assert capsys.readouterr().err.count("unstable video loss (nan) at iteration 2 on rank 0") == 1


def test_modality_comes_from_the_function_then_the_module_then_the_keys():
    class Knowing(Scripted):
        def is_image_batch(self, batch):
            return True

    for record, model, key in [
        (LossRecord(), Scripted(), "train/video_loss"),
        (LossRecord(), Knowing(), "train/image_loss"),
        (LossRecord(modality_fn=lambda batch: "video"), Knowing(), "train/video_loss"),
    ]:
        trainer = make_trainer(record, log_every_n_steps=1)
        trainer.fit(model, scripted(("video", 1, 4)))
        assert trainer.logger.column(key) == {1: 4}


def test_manual_optimization():
    trainer = make_trainer(LossRecord(batch_size_fn=lambda batch: 5))
    trainer.fit(TwoPlayers(), Batches([0, 1]))
    assert trainer.logger.column("train/loss") == {2: 7, 4: 7}
    assert trainer.logger.column("sample_counter") == {2: 5, 4: 10}


def test_micro_batches_can_be_logged_too():
    trainer = make_trainer(LossRecord(acc_freq=2), accumulate_grad_batches=4)
    trainer.fit(Scripted(), scripted(*(("video", 1, loss) for loss in range(8))))
    assert trainer.logger.column("train/micro_loss_2") == {1: 0.5, 2: 4.5}
    assert trainer.logger.column("train/micro_loss_4") == {1: 2.5, 2: 6.5}


def test_validation_is_weighted_by_batch_size_and_can_be_monitored(tmp_path, capsys):
    best = ModelCheckpoint(tmp_path, monitor="val/loss")
    trainer = make_trainer(
        LossRecord(), best, EarlyStopping("val/loss", patience=1), max_epochs=9, num_sanity_val_steps=1
    )
    trainer.fit(
        Scripted(), scripted(("video", 1, 0)), scripted(("video", 3, 1), ("images", 1, 5), ("video", 1, math.nan))
    )
    assert trainer.logger.column("val/loss") == {1: 2, 2: 2}
    assert trainer.logger.rows[1]["val/unstable_count"] == 1
    assert best.best_model_score == 2
    assert "Iteration 1: validation loss 2" in capsys.readouterr().out


def test_validation_counts_optimizer_steps_and_can_be_capped():
    class Logging(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("theirs", float(batch_idx))
            return torch.tensor(float(batch_idx))

    options = {"max_steps": 5, "accumulate_grad_batches": 3, "limit_val_batches": 3}
    model, trainer = Logging(), make_trainer(Validation(2, on_start=True), LossRecord(), **options)
    trainer.fit(model, toy_loader(), toy_loader())
    assert trainer.logger.column("val/loss") == {0: 1, 2: 1, 4: 1, 5: 1}
    assert trainer.callback_metrics["theirs"] == 1
    undisturbed = Toy()
    make_trainer(**options).fit(undisturbed, toy_loader())
    torch.testing.assert_close(model.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)


def test_rows_are_also_saved_on_s3(bucket):
    trainer = make_trainer(LossRecord(save_dir=bucket, save_every_log_n=2), LossRecord(2, save_dir=bucket), max_steps=9)
    trainer.fit(Toy(), toy_loader())
    names = ["Train_Iter000000004.json", "Train_Iter000000008.json"]
    assert storage.list_names(f"{bucket}/wandb_loss_log") == storage.list_names(f"{bucket}/wandb_loss_log@2") == names
    saved = json.loads(storage.read_bytes(f"{bucket}/wandb_loss_log/{names[1]}"))
    assert saved["train/loss"] == trainer.logger.rows[8]["train/loss"]


def test_an_open_window_survives_a_checkpoint(tmp_path):
    batches = [("video", 2, loss) for loss in (1, 2, 4, 8)]
    first = make_trainer(LossRecord(), log_every_n_steps=4)
    first.fit(Scripted(), scripted(*batches[:3]))
    first.save_checkpoint(tmp_path / "a.ckpt")
    second = make_trainer(LossRecord(), log_every_n_steps=4, max_epochs=2)
    second.fit(Scripted(), scripted(*batches[3:]), ckpt_path=tmp_path / "a.ckpt")
    assert (second.logger.rows[4]["train/loss"], second.logger.rows[4]["sample_counter"]) == (3.75, 8)


def test_the_multiplier_must_be_positive():
    with pytest.raises(InputError, match="logging_iter_multiplier"):
        LossRecord(0)


def test_predictions_are_not_taken_for_a_loss_and_tuples_get_no_modality_keys():
    class Predicting(Toy):
        def validation_step(self, batch, batch_idx):
            return self(batch[0])

    trainer = make_trainer(LossRecord())
    trainer.fit(Predicting(), toy_loader(8), toy_loader(8))
    assert [key for key in trainer.logger.rows[2] if "/" in key] == ["train/loss", "train/unstable_count"]


class Reporting(Scripted):
    """Returns the scalars of its batch, and things that are none."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        others = {"calls": self.calls.add_(1), "predictions": torch.zeros(1), "note": "text", "nothing": None}
        return super().training_step(batch, batch_idx) | batch["scalars"] | others

    validation_step = training_step


def reporting(*rows):
    return Batches([{key: torch.zeros(size), "loss": 1.0, "scalars": scalars} for key, size, scalars in rows])


def test_every_scalar_is_a_mean_over_the_samples_that_it_speaks_of():
    batches = reporting(
        ("video", 1, {"l1": torch.tensor(2.0), "some": Mean(torch.tensor(6.0), torch.tensor(1))}),
        ("images", 3, {"l1": 10, "some": Mean(torch.tensor(math.nan), torch.tensor(0))}),
        ("video", 4, {"rare": np.float32(7), "some": Mean(1.0, 4), "l1": math.inf}),
        ("video", 2, {}),
    )
    trainer = make_trainer(LossRecord(), accumulate_grad_batches=2)
    trainer.fit(Reporting(), batches, batches)
    expected = {"l1": 8, "video_l1": 2, "image_l1": 10, "rare": 7, "video_rare": 7, "some": 2, "video_some": 2}
    row = trainer.logger.rows[2]
    for prefix in ("train", "val"):
        assert {key: row[f"{prefix}/{key}"] for key in expected} == expected
    assert row["train/calls"] == pytest.approx((1 + 2 * 3 + 3 * 4 + 4 * 2) / 10) and row["train/unstable_count"] == 0
    assert not [key for key in row if key.endswith(("predictions", "note", "nothing", "image_some", "image_rare"))]


def ranks_that_return_other_keys(folder):
    def train(steps):
        trainer = make_trainer(LossRecord(), Checkpointer(), **options, max_steps=steps)
        own = {"first": 1.0, "both": 2.0} if trainer.global_rank == 0 else {"both": 6.0, "second": 3.0}
        batches = reporting(*[("video", 1 + 2 * trainer.global_rank, own)] * 4)
        trainer.fit(Reporting(), batches, ckpt_path=find_checkpoint(folder))
        return trainer.callback_metrics

    options = {"strategy": "ddp", "devices": 2, "default_root_dir": folder, "log_every_n_steps": 3}
    train(2)
    metrics = train(3)
    assert [metrics[f"train/{key}"] for key in ("first", "both", "second")] == [1, 5, 3]
    assert metrics["sample_counter"] == 12


@pytest.mark.slow
def test_ranks_may_return_different_keys_in_a_window_that_spans_a_resume(tmp_path):
    on_ranks(2, ranks_that_return_other_keys, tmp_path)


def test_a_window_is_a_metric_that_agrees_with_torchmetrics_own_mean():
    window, oracle = Window(), torchmetrics.MeanMetric(nan_strategy="ignore").set_dtype(torch.float64)
    for value, weight in [(1.5, 2), (math.nan, 3), (-4.0, 5), (1e9, 1)]:
        window.add("a", torch.tensor(value), weight)
        oracle.update(value, weight)
    window.update()
    total = Total(*window.compute()[0].tolist())
    assert isinstance(window, torchmetrics.Metric) and (total.weight, total.nonfinite) == (8, 1)
    assert total.mean == pytest.approx(oracle.compute().item(), rel=1e-12)
    window.reset()
    assert not window.metric_state["sums"].any()


def test_a_key_that_the_module_logs_itself_keeps_the_modules_value():
    class LogsItself(Toy):
        def training_step(self, batch, batch_idx):
            self.log("train/accuracy", 0.75)
            return {"loss": super().training_step(batch, batch_idx), "accuracy": 0.25, "other": 0.5}

    trainer = make_trainer(LossRecord(), logger=Rows(), max_steps=4, log_every_n_steps=2)
    trainer.fit(LogsItself(), toy_loader())
    assert {row["train/accuracy"] for row in trainer.logger.rows.values() if "train/accuracy" in row} == {0.75}
    assert trainer.logger.rows[4]["train/other"] == 0.5
