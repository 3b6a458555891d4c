import errno
import fcntl
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_cosmos import storage
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import find_checkpoint, load_checkpoint
from lightning_cosmos.checkpoints.format import DamagedCheckpoint
from lightning_cosmos.checkpoints.io import copy_checkpoint
from lightning_cosmos.storage.downloads import local_copy
from tests.checkpoints.test_files import flip
from tests.commands import run_python
from tests.storage.stores import unreliable_store
from tests.toy import Toy, make_trainer, toy_loader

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
    assert not folder.exists()


def test_a_copy_outlasts_other_users_and_a_changed_file_is_fetched_again(bucket, folder):
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    with local_copy(f"{bucket}/a.ckpt") as first:
        storage.write_bytes(f"{bucket}/a.ckpt", CONTENT[::-1])
        with local_copy(f"{bucket}/a.ckpt") as second:
            assert Path(second).read_bytes() == CONTENT[::-1]
        assert Path(first).read_bytes() == CONTENT


def test_a_file_system_without_locks(bucket, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    with local_copy(f"{bucket}/a.ckpt") as first, local_copy(f"{bucket}/a.ckpt") as second:
        assert Path(first).read_bytes() == Path(second).read_bytes() == CONTENT
    assert not folder.exists()


def test_a_copy_that_a_dead_machine_left_is_not_trusted(bucket, folder):
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    with local_copy(f"{bucket}/a.ckpt") as path:
        pass
    storage.write_bytes(path, bytes(len(CONTENT)))
    with local_copy(f"{bucket}/a.ckpt") as path:
        assert Path(path).read_bytes() == CONTENT


def test_shards_are_downloaded_once(bucket, folder):
    source = Path(__file__).parent.parent / "released/version_1/sharded/checkpoints/iter_000000002"
    copy_checkpoint(str(source), f"{bucket}/checkpoints/{source.name}")
    size = sum(file.stat().st_size for file in source.glob("shard_*"))
    with unreliable_store() as store:
        loaded = load_checkpoint(bucket)
    assert size < store.read - (source / "meta.ckpt").stat().st_size < 1.5 * size
    torch.testing.assert_close(dict(loaded["state_dict"]), dict(load_checkpoint(source)["state_dict"]), rtol=0, atol=0)
    flip(f"{bucket}/checkpoints/{source.name}/shard_00001.ckpt")
    with pytest.raises(DamagedCheckpoint, match="shard_00001.ckpt does not match its checksum"):
        load_checkpoint(f"{bucket}/checkpoints/{source.name}")
    assert not folder.exists()


def train(run, steps, ckpt_path=None):
    model = Toy()
    model.register_buffer("ballast", torch.zeros(100_000))  # so that listings are small beside a checkpoint
    trainer = make_trainer(Checkpointer(1), default_root_dir=run, max_steps=steps)
    trainer.fit(model, toy_loader(), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("name", ["checkpoints", "checkpoints/iter_000000002.ckpt"])
def test_a_resume_downloads_its_checkpoint_once(bucket, folder, name):
    train(bucket, 2)
    size = len(storage.read_bytes(find_checkpoint(bucket)))
    assert not folder.exists()  # finding one takes no room on disk
    with unreliable_store() as store:
        assert train(bucket, 2, f"{bucket}/{name}").global_step == 2
    assert store.written == 0 and size <= store.read < 1.5 * size
    assert not folder.exists()


@pytest.mark.parametrize("truncate", [False, True])
def test_a_damaged_download_is_skipped_and_makes_room(bucket, folder, capsys, monkeypatch, truncate):
    train(bucket, 2)
    newest = find_checkpoint(bucket)
    storage.write_bytes(newest, storage.read_bytes(newest)[:-200]) if truncate else flip(newest)
    read_blocks, on_disk = storage.read_blocks, []

    def counting(source):
        yield from read_blocks(source)
        on_disk.append(sum(entry.suffix in ("", ".partial") for entry in folder.iterdir()))

    monkeypatch.setattr(storage, "read_blocks", counting)
    assert load_checkpoint(bucket)["global_step"] == 1
    assert f"skipping a damaged checkpoint: {newest} " in capsys.readouterr().err
    assert on_disk == [1, 1] and not folder.exists()


def test_a_system_without_fcntl(bucket, folder):
    storage.write_bytes(f"{bucket}/a.ckpt", CONTENT)
    program = f"""
import sys
sys.modules["fcntl"] = None
from lightning_cosmos.storage import downloads, leases
with leases.leased("{bucket}", print), downloads.local_copy("{bucket}/a.ckpt") as path:
    print(len(open(path, "rb").read()), "bytes")
"""
    assert f"{len(CONTENT)} bytes" in run_python("-c", program)
