"""One run at a time in an S3 folder."""

import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from lightning_cosmos import storage
from lightning_cosmos.cli.main import main
from lightning_cosmos.storage import leases
from tests.commands import arguments, column, finish, fit, started, wait_for
from tests.storage.stores import unreliable_store

ME = f"pid {os.getpid()} on {platform.node()}"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 0.2)


def leased(folder):
    return leases.leased(folder, lambda other: None)


def move_to_another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_second_run_is_refused_by_name_and_writes_nothing(bucket, elsewhere, monkeypatch, tmp_path, capsys):
    with leased(f"{bucket}/run"):
        if elsewhere:
            move_to_another_machine(monkeypatch, tmp_path)
        assert main(arguments(f"{bucket}/run/")) == 2
        assert storage.list_names(f"{bucket}/run") == [".lease"]
        with leased(f"{bucket}/run2"):
            pass
    assert f"Another process ({ME}) is training in {bucket}/run" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("mode", ["ok", "plain", "flaky"])
def test_a_folder_is_held_and_then_free(bucket, mode, monkeypatch, capsys):
    monkeypatch.setattr(leases, "RENEW_SECONDS", 10)
    with unreliable_store() as store:
        store.mode = mode
        for _ in range(3):
            with leased(bucket), pytest.raises(leases.Taken, match=ME), leased(bucket):
                pass
            assert storage.list_names(bucket) == []
    assert not list(storage.cache_dir("leases", bucket).iterdir()) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize("left", [b"pid 7 on \x1b[2Jgone\nabc\n1", b"", b"\xff\xfe"])
def test_a_dead_machines_lease_expires(bucket, left, monkeypatch, capsys):
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.5)
    storage.write_bytes(f"{bucket}/.lease", left)
    with leased(bucket):
        assert storage.read_bytes(f"{bucket}/.lease").startswith(ME.encode())
    assert "\x1b" not in capsys.readouterr().out


def test_an_old_lease_costs_no_wait(bucket, monkeypatch, capsys):
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 1)
    storage.write_bytes(f"{bucket}/.lease", b"pid 7 on gone\nabc\n1")
    time.sleep(2.1)
    with leased(bucket):
        assert "Waiting" not in capsys.readouterr().out


def test_of_two_that_both_found_the_folder_free_one_gets_it(bucket, monkeypatch):
    claim, both, in_turn = leases._Lease.claim, threading.Barrier(2), threading.Lock()

    def claim_late(lease, left):
        both.wait(60)
        with in_turn:  # moto's conditional writes are not atomic
            claim(lease, left)

    monkeypatch.setattr(leases._Lease, "claim", claim_late)
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        starts = [pool.submit(stack.enter_context, leased(bucket)) for _ in range(2)]
        assert {type(start.exception()) for start in starts} == {type(None), leases.Taken}


def test_a_store_that_takes_no_writes_is_a_warning(bucket, capsys):
    with unreliable_store() as store:
        store.mode = "deny"
        with leased(bucket):
            assert f"{bucket} cannot be locked" in capsys.readouterr().err


def test_an_outage_is_no_loss_and_a_takeover_is(bucket):
    losses = []
    with unreliable_store() as store, leases.leased(bucket, losses.append):
        store.mode = "gone"
        time.sleep(1)
        store.mode = "ok"
        before = storage.read_bytes(f"{bucket}/.lease")
        wait_for(lambda: storage.read_bytes(f"{bucket}/.lease") != before, seconds=60)
        assert not losses
        wait_for(lambda: losses or storage.write_bytes(f"{bucket}/.lease", b"pid 7 on other\nabc\n1"), seconds=60)
    assert losses == ["pid 7 on other"] and storage.exists(f"{bucket}/.lease")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "suspended"])
def test_a_run_takes_over_from_one_that_is_gone(bucket, fate, monkeypatch, tmp_path, capsys):
    run, endless = f"{bucket}/run", {"trainer.max_steps": 10**6, "checkpoint.every_n": 10**6}
    with started("-m", "lightning_cosmos", *arguments(run, endless)) as first:
        wait_for(lambda: storage.exists(f"{run}/metrics.jsonl"), first)
        if fate == "killed":
            first.kill()
            first.wait()
            fit(run)
            assert "Waiting" not in capsys.readouterr().out and 6 in column(run, "train/loss")
            return
        first.send_signal(signal.SIGSTOP)
        move_to_another_machine(monkeypatch, tmp_path)
        monkeypatch.setattr(leases, "EXPIRY_SECONDS", 3)
        monkeypatch.setattr(leases, "RENEW_SECONDS", 2)
        with leased(run):
            first.send_signal(signal.SIGCONT)
            assert f"Another process ({ME}) took over {run}" in finish(first, code=1)
        assert not storage.list_names(f"{run}/checkpoints")
