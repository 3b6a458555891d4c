"""Whole runs on a store that is slow, or that fails now and then."""

import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_cosmos import storage
from lightning_cosmos.callbacks import Checkpointer, Watchdog
from lightning_cosmos.storage import parts
from tests.checkpoints.kills import kill_then_finish, run_job
from tests.commands import assert_same_run, on_ranks
from tests.storage.stores import unreliable_store
from tests.toy import Toy, make_trainer, toy_loader

pytestmark = pytest.mark.slow


def test_kills_change_nothing_on_a_store_that_fails_1_request_in_10(bucket, tmp_path):
    run_job(tmp_path, "single", 12)
    with unreliable_store() as store:
        store.mode, moments = "flaky", ["accumulation", "save"]
        assert kill_then_finish(f"{bucket}/run", "single", 12, moments, seed=7) == moments
    print(f"{store.failed} requests failed")
    assert store.failed >= 10
    assert_same_run(f"{bucket}/run", tmp_path)


def resume_slowly(run):
    def train(steps, *callbacks, **options):
        trainer = make_trainer(Checkpointer(), *callbacks, default_root_dir=run, max_steps=steps, devices=2)
        trainer.fit(Toy(), toy_loader(), **options)
        trainer.strategy.barrier()
        return trainer.global_step

    def slowly(location):
        for block in read_blocks(location):
            time.sleep(0.5)
            yield block

    def back_to_normal(*_):
        assert time.monotonic() - began > 2 * watchdog.timeout
        storage.read_blocks, watchdog.timeout = read_blocks, 600

    train(1)
    read_blocks, storage.read_blocks = storage.read_blocks, slowly
    parts.PART_BYTES = len(storage.read_bytes(f"{run}/checkpoints/iter_000000001.ckpt")) // 20
    began, watchdog = time.monotonic(), Watchdog(4)
    assert train(1, watchdog, LambdaCallback(on_load_checkpoint=back_to_normal), ckpt_path=f"{run}/checkpoints") == 1


def test_a_download_longer_than_the_watchdogs_timeout_ends_no_rank(bucket):
    on_ranks(2, resume_slowly, bucket)
