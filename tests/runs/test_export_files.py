"""An export is whole or absent, and damage to it is found."""

import random
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from diffusers import CosmosTransformer3DModel
from torch.testing import assert_close

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, RunError
from lightning_cosmos.modules import export_run
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.predict import files
from tests.modules.test_start_weights import ALSO_TRAINED, adapted, assert_same_output, started, train
from tests.tiny_models import transformer

NAMES = ["folder", "model.pt", "lora.safetensors"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    transformer().save_pretrained((folder := tmp_path_factory.mktemp("run")) / "base")
    train(adapted(folder / "base", also=ALSO_TRAINED), folder)
    return folder


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@contextmanager
def room_for(size):
    """The system refuses to let a file grow past it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def opened(run, place):
    if place.suffix == ".safetensors":
        return started(adapted(run / "base", init_from=str(place))).net
    return CosmosDiT.from_pretrained(place)


@pytest.mark.parametrize("name", NAMES)
def test_a_flipped_bit_is_found(run, tmp_path, name):
    place, choose = Path(export_run(run, tmp_path / name)), random.Random(0)
    for file in [file for file in tmp_path.rglob("*") if file.suffix in (".pt", ".safetensors")]:
        whole = file.read_bytes()
        for _ in range(10):
            data = bytearray(whole)
            data[choose.randrange(len(data) // 2, len(data))] ^= 1 << choose.randrange(8)
            storage.write_bytes(file, data)
            with pytest.raises(InputError, match=f"{file}.*repeat the export"):
                opened(run, place)
        storage.write_bytes(file, whole)
    assert_same_output(opened(run, place), opened(run, Path(export_run(run, tmp_path / "again"))))


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_full_disk_is_named_and_changes_nothing(run, tmp_path, name, earlier):
    export_run(run, tmp_path / ("out" if earlier else "other") / name, dtype="bfloat16")
    before = contents(tmp_path)
    for size in range(0, 10_000, 1000):
        with pytest.raises(RunError, match=f"Cannot export to {tmp_path}/out.*Free some space"), room_for(size):
            export_run(run, tmp_path / "out" / name, overwrite=True)
        assert {k: v for k, v in contents(tmp_path).items() if k != tmp_path / "out" or earlier} == before


@pytest.mark.parametrize("remote", [False, True])
def test_a_large_export_is_sharded_and_replaces_an_earlier_one_whole(run, tmp_path, monkeypatch, request, remote):
    place = f"{request.getfixturevalue('bucket')}/out" if remote else tmp_path / "out"
    expected = CosmosDiT.from_pretrained(export_run(run, tmp_path / "model.pt")).state_dict()
    storage.write_bytes(storage.join(place, "README.md"), b"mine")
    for limit, count in ((10**9, 3), (60_000, 6), (10**9, 3)):
        monkeypatch.setattr(files, "MAX_SHARD_BYTES", limit)
        export_run(run, place, overwrite=True)
        assert len(storage.list_names(place)) == count
        loaded = (CosmosDiT if remote else CosmosTransformer3DModel).from_pretrained(place)
        assert_close(dict(loaded.state_dict()), dict(expected), rtol=0, atol=0)


def test_damage_to_an_export_without_our_checksum_is_found_by_the_zips_own(tmp_path):
    released = Path(__file__).parent.parent / "released/3560f29/exports/model.pt"
    data = bytearray(released.read_bytes())
    data[data.index(torch.load(released)["net.final_layer.linear.weight"].numpy().tobytes())] ^= 64
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(InputError, match="model.pt are damaged"):
        CosmosDiT.from_pretrained(tmp_path / "model.pt")
