import functools
import signal

import pytest

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import load_checkpoint
from tests.checkpoints.kills import command, kill_then_finish, run_job
from tests.commands import arguments, assert_same_run, cosmos, started, wait_for

pytestmark = pytest.mark.slow
STEPS = 12


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def run(layout):
        folder = tmp_path_factory.mktemp(layout)
        run_job(folder, layout, STEPS)
        return folder

    return run


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("layout", ["single", "ddp", "fsdp"])
def test_kill_9_changes_nothing(tmp_path, request, unbroken, layout, remote):
    run = f"{request.getfixturevalue('bucket')}/run" if remote else tmp_path
    moments = ["accumulation", "save"]
    assert kill_then_finish(run, layout, STEPS, moments, seed=len(layout) + remote) == moments
    assert_same_run(run, unbroken(layout))
    assert len(storage.list_names(f"{run}/checkpoints")) == 1
    assert len(storage.read_bytes(f"{run}/metrics.jsonl").splitlines()) == len({0, 3, 5, 6, 9, 10, 12})


@pytest.mark.parametrize(
    "layout, signals",
    [
        ("ddp", [(signal.SIGTERM, 1), (signal.SIGINT, "all")]),
        ("fsdp", [(signal.SIGTERM, "all"), (signal.SIGUSR1, 0)]),
    ],
)
def test_a_signal_to_any_rank_or_to_all_saves_that_step(tmp_path, unbroken, layout, signals):
    for done, (number, target) in enumerate(signals, 1):
        cosmos(command(tmp_path, layout, STEPS), 128 + number, {"PLAN": f"accumulation 7 {number:d} {target}"})
        assert load_checkpoint(tmp_path)["global_step"] == 3 * done
    run_job(tmp_path, layout, STEPS)
    assert_same_run(tmp_path, unbroken(layout))


def test_a_second_live_process_is_refused(tmp_path):
    endless = arguments(tmp_path, {"trainer.max_steps": 10**6})
    with started("-m", "lightning_cosmos", *endless) as first:
        wait_for((tmp_path / "metrics.jsonl").exists, first)
        assert f"Another process (pid {first.pid}" in cosmos(endless, code=2)
