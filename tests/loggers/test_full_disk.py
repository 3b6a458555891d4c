"""A metrics file that cannot grow. The kernel's limit on file sizes stands in for a full disk."""

import json
import resource
from contextlib import contextmanager

import pytest

from lightning_cosmos.callbacks import LossRecord
from lightning_cosmos.errors import RunError
from lightning_cosmos.loggers import JSONLLogger, load_metrics
from tests.loggers.test_jsonl import strict_rows
from tests.toy import Toy, make_trainer, toy_loader


@pytest.fixture(autouse=True)
def _said_in_memory(capsys):
    """pytest's own capture is a file."""


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def log_steps(logger, steps, sign=1):
    for step in steps:
        logger.log_metrics({"loss": sign * step}, step)
        logger.log_metrics({"text": "x" * 100}, step)


def losses(rows):
    assert all(len(row["text"]) == 100 for row in rows)
    return [row["loss"] for row in rows]


@pytest.mark.parametrize("size", range(1100, 1300, 19))  # the end falls all over a row
@pytest.mark.parametrize("killed", [False, True])
def test_rows_wait_elsewhere_and_come_home(tmp_path, size, killed, capsys):
    logger = JSONLLogger(tmp_path)
    with files_up_to(size):
        log_steps(logger, range(1, 11))
        killed or logger.finalize("success")
    said = capsys.readouterr().err
    assert f"cannot write {tmp_path}/metrics.jsonl" in said and (killed or "running the same command" in said)
    assert len(strict_rows(tmp_path)) < 10 and losses(load_metrics(tmp_path)) == list(range(1, 11))
    with JSONLLogger(tmp_path) as again:
        killed and again.rewind(9)
    assert losses(strict_rows(tmp_path)) == losses(load_metrics(tmp_path)) == list(range(1, 11 - killed))


def test_rows_follow_at_the_end_however_many(tmp_path):
    with JSONLLogger(tmp_path) as logger, files_up_to(0):
        for step in range(10_050):
            logger.log_metrics({}, step)
    assert len(strict_rows(tmp_path)) == 10_050


def test_a_resume_on_a_full_disk_still_drops_the_later_rows(tmp_path):
    with JSONLLogger(tmp_path) as logger:
        log_steps(logger, range(1, 11))
    with files_up_to(600), JSONLLogger(tmp_path) as logger:
        logger.rewind(7)
        log_steps(logger, [8, 9], sign=-1)
    assert losses(load_metrics(tmp_path)) == [1, 2, 3, 4, 5, 6, 7, -8, -9]


def test_rows_that_no_disk_takes_are_printed_and_fail_the_run(tmp_path, capsys):
    trainer = make_trainer(LossRecord(), logger=JSONLLogger(tmp_path), max_steps=16, log_every_n_steps=1)
    with files_up_to(700), pytest.raises(RunError, match=f"{tmp_path}/metrics.jsonl lacks the .* Free some space"):
        trainer.fit(Toy(), toy_loader())
    printed = [json.loads(line) for line in capsys.readouterr().err.splitlines() if line.startswith("{")]
    assert [row["global_step"] for row in load_metrics(tmp_path) + printed] == list(range(1, 17))


def test_a_new_run_does_not_drop_old_rows_that_it_cannot_keep(tmp_path):
    with JSONLLogger(tmp_path) as logger:
        log_steps(logger, [1, 2, 3])
    with files_up_to(100), pytest.raises(RunError, match="Cannot keep an earlier run's rows"):
        JSONLLogger(tmp_path).rewind(0)
    assert losses(strict_rows(tmp_path)) == [1, 2, 3]


def test_a_run_on_s3_needs_no_room_on_its_machine(bucket):
    with JSONLLogger(bucket) as logger:
        log_steps(logger, [1, 2])
    with files_up_to(250), JSONLLogger(bucket) as logger:
        logger.rewind(2)
        log_steps(logger, range(3, 7))
        assert losses(load_metrics(bucket)) == [1, 2, 3, 4, 5, 6]
    assert losses(strict_rows(bucket)) == [1, 2, 3, 4, 5, 6]
