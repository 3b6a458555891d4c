import json
import math
import time
from datetime import datetime, timedelta

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from lightning_cosmos import storage
from lightning_cosmos.callbacks import GradClip, LossRecord
from lightning_cosmos.loggers import JSONLLogger, jsonl, load_metrics
from lightning_cosmos.storage import uploads
from tests.storage.stores import unreliable_store
from tests.toy import Toy, make_trainer, toy_loader


def strict_rows(folder):
    lines = storage.read_bytes(storage.join(folder, "metrics.jsonl")).decode().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/run [1]"


def test_a_step_is_one_strict_row_flushed_at_once(tmp_path):
    metrics = {"a": torch.tensor(0.5), "nan": math.nan, "n": np.int64(3), "text": "é\n\u2028", "list": [math.inf, 1]}
    given = dict(metrics)
    with JSONLLogger(tmp_path) as logger:
        logger.log_metrics(metrics, 1)
        logger.log_metrics({"b": 2}, 1)
        (row,) = strict_rows(tmp_path)
    assert datetime.fromisoformat(row.pop("created_at")).utcoffset() == timedelta(0)
    assert row == {"global_step": 1, "a": 0.5, "nan": None, "n": 3, "text": "é\n\u2028", "list": [None, 1], "b": 2}
    assert metrics.keys() == given.keys() and metrics["a"] is given["a"]


def test_rewinding_drops_later_rows_and_a_torn_line(folder):
    killed = JSONLLogger(folder)
    for step in range(1, 6):
        killed.log_metrics({"loss": step}, step)
    uploads.flush()
    file = storage.join(folder, "metrics.jsonl")
    storage.write_bytes(file, storage.read_bytes(file) + b'{"global_step": 6, "lo')
    assert [row["loss"] for row in load_metrics(folder)] == [1, 2, 3, 4, 5]
    with JSONLLogger(folder) as resumed:
        resumed.rewind(3)
        resumed.log_metrics({"val": 0}, 3)
        resumed.log_metrics({"loss": 40}, 4)
    assert [(row["loss"], "val" in row) for row in strict_rows(folder)] == [(1, 0), (2, 0), (3, 1), (40, 0)]
    assert storage.list_names(folder) == ["metrics.jsonl"]


def test_a_new_run_in_a_used_folder_keeps_the_old_rows(tmp_path):
    for steps in (6, 2):
        make_trainer(LossRecord(), logger=JSONLLogger(tmp_path), max_steps=steps).fit(Toy(), toy_loader())
    assert len(strict_rows(tmp_path)) == 1
    (kept,) = tmp_path.glob("metrics.before-*.jsonl")
    assert len(kept.read_text().splitlines()) == 3


def test_with_self_log_and_another_logger_each_step_ends_up_once(folder, tmp_path):
    class Logging(Toy):
        def training_step(self, batch, batch_idx):
            self.log("theirs", 1.0)
            return super().training_step(batch, batch_idx)

    csv = CSVLogger(tmp_path / "csv")
    trainer = make_trainer(
        GradClip(), LossRecord(), logger=[JSONLLogger(folder), csv], max_steps=3, log_every_n_steps=1
    )
    trainer.fit(Logging(), toy_loader())
    rows = strict_rows(folder)
    assert [row["global_step"] for row in rows] == [1, 2, 3]
    assert all({"theirs", "train/loss", "clip_grad_norm/global"} <= row.keys() for row in rows)
    assert "train/loss" in storage.read_bytes(f"{csv.log_dir}/metrics.csv").decode()


def test_rows_that_the_disk_refused_follow_later(tmp_path, capsys):
    logger = JSONLLogger(tmp_path / "run")
    logger.log_metrics({"loss": 1}, 1)
    (tmp_path / "run").rename(tmp_path / "away")
    (tmp_path / "run").write_text("in the way")
    for step in (2, 3):
        logger.log_metrics({"loss": step}, step)
    (tmp_path / "run").unlink()
    (tmp_path / "away").rename(tmp_path / "run")
    logger.log_metrics({"loss": 4}, 4)
    assert [row["loss"] for row in strict_rows(tmp_path / "run")] == [1, 2, 3, 4]
    assert capsys.readouterr().err.count("cannot write") == 1


def test_a_row_on_s3_does_not_cost_all_history(bucket, monkeypatch):
    monkeypatch.setattr(jsonl, "_ROWS_PER_PART", 4)
    with unreliable_store() as store, JSONLLogger(bucket) as logger:
        for step in range(60):
            logger.log_metrics({"text": "x" * 1000}, step)
            uploads.drain()  # the worst case: no two writes are merged
        assert len(load_metrics(bucket)) == 60
        assert store.written < 6 * 60_000  # rewriting the file each time would be 30 times its size


class Outage(Callback):
    def __init__(self, store, mode, until):
        self.store, self.mode, self.until, self.steps = store, mode, until, 0

    def on_train_batch_end(self, trainer, *_):
        self.steps += 1
        self.store.mode = self.mode if 2 <= trainer.global_step < self.until else "ok"
        time.sleep(0.05)


@pytest.mark.parametrize("mode", ["frozen", "gone", "deny"])
def test_rows_are_sent_when_the_store_is_back(bucket, mode):
    with unreliable_store() as store:  # it comes back only if training goes on without it
        trainer = make_trainer(
            Outage(store, mode, 10), LossRecord(save_dir=bucket), logger=JSONLLogger(bucket), max_steps=12
        )
        trainer.fit(Toy(), toy_loader())
    assert [row["global_step"] for row in strict_rows(bucket)] == [2, 4, 6, 8, 10, 12]
    assert len(storage.list_names(f"{bucket}/wandb_loss_log")) == 6


@pytest.mark.parametrize("mode", ["frozen", "deny"])
def test_rows_stay_on_local_disk_if_it_never_is(bucket, mode, monkeypatch, capsys):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 1.0)
    with unreliable_store() as store:
        make_trainer(Outage(store, mode, 99), LossRecord(), logger=JSONLLogger(bucket), max_steps=6).fit(
            Toy(), toy_loader()
        )
    kept = capsys.readouterr().err.rpartition("They are kept in ")[2].strip().rstrip(".")
    assert [row["global_step"] for row in strict_rows(f"{kept}/{bucket.replace('://', '/')}")] == [2, 4, 6]


def test_history_that_cannot_be_read_is_not_overwritten(bucket, monkeypatch):
    monkeypatch.setattr(jsonl, "_STORE_SECONDS", 0.5)
    with JSONLLogger(bucket) as logger:
        logger.log_metrics({"loss": 1}, 1)
    with unreliable_store() as store, JSONLLogger(bucket) as logger:
        store.mode = "frozen"
        logger.rewind(1)
        store.mode = "ok"
        monkeypatch.setattr(jsonl, "_STORE_SECONDS", 20)
        logger.log_metrics({"loss": 2}, 2)
    assert [row["loss"] for row in strict_rows(bucket)] == [1, 2]


class SelfLogging(Toy):
    def training_step(self, batch, batch_idx):
        self.log("rate", self.options["lr"])
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.log("rate", -1.0)


def test_without_our_callbacks_runs_do_not_mix_either(tmp_path):
    def run(lr, steps, **options):
        trainer = make_trainer(logger=JSONLLogger(tmp_path), max_steps=steps, log_every_n_steps=1)
        trainer.fit(SelfLogging(lr), toy_loader(), **options)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return [row["rate"] for row in load_metrics(tmp_path)]

    assert run(0.25, 6) == [0.25] * 6
    assert run(0.125, 2) == [0.125] * 2
    (aside,) = tmp_path.glob("metrics.before-*")
    assert [row["rate"] for row in load_metrics(aside)] == [0.25] * 6
    assert run(0.5, 5, ckpt_path=tmp_path / "2.ckpt") == [0.125] * 2 + [0.5] * 3
    assert run(1.0, 3, ckpt_path=tmp_path / "2.ckpt") == [0.125] * 2 + [1.0]


def test_evaluation_has_a_file_of_its_own(folder):
    logger = JSONLLogger(folder)
    make_trainer(logger=logger, max_steps=1, log_every_n_steps=1).fit(SelfLogging(0.25), toy_loader())
    make_trainer(logger=logger).test(SelfLogging(), toy_loader(8))
    assert [row["rate"] for row in load_metrics(folder)] == [0.25]
    assert [row["rate"] for row in load_metrics(folder, filename="metrics.eval.jsonl")] == [-1]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_a_row_at_step_0_costs_a_resumed_run_nothing_and_joins_a_new_one(tmp_path, hook):
    def run(note, steps, **options):
        noting = LambdaCallback(**{hook: lambda trainer, _: trainer.logger.log_metrics({"note": note}, 0)})
        trainer = make_trainer(noting, logger=JSONLLogger(tmp_path), max_steps=steps, log_every_n_steps=1)
        trainer.fit(SelfLogging(), toy_loader(), **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        rows = load_metrics(tmp_path)
        return rows[0]["note"], len(rows), len(list(tmp_path.glob("metrics.before-*")))

    assert run(1, 3) == (1, 3, 0)
    assert run(2, 5, ckpt_path=tmp_path / "last.ckpt") == (2, 5, 0)
    assert run(3, 2) == (3, 2, 1)


def test_a_file_that_was_edited_is_read_or_its_lines_are_named(tmp_path, capsys):
    lines = ['{"global_step": 1.0}', "", '{"global_step": "2"}', '{"global_step": 3,}', '{"global_step": 4.5}', "[1]"]
    (tmp_path / "a.JSONL").write_text("\r\n".join([*lines, '{"global_st']), encoding="utf-8-sig")
    assert load_metrics(tmp_path / "a.JSONL") == [{"global_step": 1}, {"global_step": 2}]
    assert f"{tmp_path}/a.JSONL: passing over line 4, 5, 6. " in capsys.readouterr().err
