import os
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import VerifiedCheckpointIO, find_checkpoint, load_checkpoint
from lightning_cosmos.checkpoints.format import DamagedCheckpoint, read_file, verify_file, write_file
from lightning_cosmos.errors import InputError, RunError
from tests.storage.stores import unreliable_store

CONTENT = {"state_dict": {"w": torch.arange(300.0)}, "global_step": 1}


def save(folder, iteration):
    path = f"{folder}/iter_{iteration:09d}.ckpt"
    VerifiedCheckpointIO().save_checkpoint({**CONTENT, "global_step": iteration}, path)
    return path


def flip(path, position=None):
    data = bytearray(storage.read_bytes(path))
    data[len(data) // 2 if position is None else position % len(data)] ^= 4
    storage.write_bytes(path, bytes(data))


def test_it_is_an_ordinary_torch_file(tmp_path):
    path = save(tmp_path, 1)
    assert torch.load(path, weights_only=True)["cosmos_format_version"] == 1
    assert zipfile.ZipFile(path).testzip() is None


@given(position=st.integers(-60, 4000), truncate=st.booleans())
def test_damage_is_noticed_or_harmless(tmp_path_factory, position, truncate):
    path = str(tmp_path_factory.mktemp("damage") / "a.ckpt")
    write_file(CONTENT, path)
    size = os.path.getsize(path)
    os.truncate(path, position % size) if truncate else flip(path, position)
    try:
        verify_file(path)
    except DamagedCheckpoint:
        return
    assert position % size >= size - 31  # only the checksum's own label may be hit unnoticed
    torch.testing.assert_close(read_file(path), CONTENT)


@pytest.mark.parametrize("remote", [False, True])
def test_the_newest_good_one_is_found(tmp_path, request, capsys, remote):
    run = request.getfixturevalue("bucket") if remote else str(tmp_path)
    assert find_checkpoint(run) is None
    paths = [save(f"{run}/checkpoints", iteration) for iteration in (2, 10, 30)]
    storage.write_bytes(f"{run}/checkpoints/iter_000000040/shard_00000.ckpt", b"a killed save")
    assert find_checkpoint(run) == find_checkpoint(f"{run}/checkpoints") == paths[2]
    flip(paths[2])
    storage.write_bytes(paths[1], storage.read_bytes(paths[1])[:-200])
    assert load_checkpoint(run)["global_step"] == 2
    assert capsys.readouterr().err.count("damaged checkpoint") == 2
    storage.write_bytes(paths[0], b"")
    with pytest.raises(RunError, match="All 3 checkpoint"):
        find_checkpoint(run)


def test_a_store_that_cannot_be_listed_is_not_an_empty_one(bucket):
    save(bucket, 1)
    with unreliable_store() as store, pytest.raises(RunError, match="Cannot list"):
        store.mode = "gone"
        find_checkpoint(bucket)


def test_lightnings_own_files_are_verified_and_read(tmp_path):
    torch.save(CONTENT, path := tmp_path / "iter_000000001.ckpt")
    assert find_checkpoint(tmp_path) == str(path) and load_checkpoint(path)["global_step"] == 1
    flip(path, path.read_bytes().index(CONTENT["state_dict"]["w"][100:102].numpy().tobytes()))
    with pytest.raises(DamagedCheckpoint):
        load_checkpoint(path)


def test_a_newer_format_is_refused_not_skipped(tmp_path):
    save(tmp_path, 1)
    write_file({**CONTENT, "cosmos_format_version": 2}, str(tmp_path / "iter_000000002.ckpt"))
    with pytest.raises(InputError, match="format version 2.*Upgrade"):
        load_checkpoint(tmp_path)


def test_pickled_objects_are_not_loaded(tmp_path):
    write_file({**CONTENT, "object": Path("x")}, str(tmp_path / "a.ckpt"))
    with pytest.raises(InputError, match="could run code"):
        load_checkpoint(tmp_path / "a.ckpt")
