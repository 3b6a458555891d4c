import fcntl
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.downloads import local_copy
from tests.stores import unreliable_store

CONTENT = os.urandom(100_000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return storage.cache_dir("downloads") / platform.node()


def test_ranks_share_one_download_and_the_last_clears_up(bucket, folder):
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    storage.write_bytes(folder / "killed.partial", b"debris")
    all_have_it = threading.Barrier(4)

    def rank(_):
        with local_copy(f"{bucket}/a.ckpt") as path:
            all_have_it.wait(120)
            return Path(path).read_bytes()

    with unreliable_store() as store, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rank, range(4))) == [CONTENT] * 4
    assert len(CONTENT) <= store.read < 2 * len(CONTENT)
    assert os.listdir(folder) == ["users.lock"]


def test_a_copy_outlasts_other_users_and_a_changed_file_is_fetched_again(bucket, folder):
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    with local_copy(f"{bucket}/a.ckpt") as first:
        storage.write_bytes(f"{bucket}/a.ckpt", CONTENT[::-1])
        with local_copy(f"{bucket}/a.ckpt") as second:
            assert Path(second).read_bytes() == CONTENT[::-1]
        assert Path(first).read_bytes() == CONTENT


def test_a_file_system_without_locks(bucket, folder, monkeypatch):
    def refuse(*_):
        raise OSError("Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    with local_copy(f"{bucket}/a.ckpt") as first, local_copy(f"{bucket}/a.ckpt") as second:
        assert first != second and Path(first).read_bytes() == Path(second).read_bytes() == CONTENT
    assert os.listdir(folder) == ["users.lock"]
