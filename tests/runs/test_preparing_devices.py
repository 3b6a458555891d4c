"""`prepare` on several devices, and its writing in the background."""

import threading

import pytest
import torch
from safetensors.torch import load

from lightning_cosmos.data.folders.cache import LatentCache
from lightning_cosmos.errors import RunError
from lightning_cosmos.runs import preparing
from tests.runs.test_preparing import EVERYTHING, Project


@pytest.mark.parametrize(
    "accelerator, devices, local_rank, expected",
    [
        ("gpu", "auto", None, [0, 1, 2, 3]),
        ("gpu", -1, None, [0, 1, 2, 3]),
        ("auto", 2, None, [0, 1]),
        ("gpu", "2", None, [0, 1]),
        ("gpu", "1,3,", None, [1, 3]),
        ("gpu", [2], None, [2]),
        ("gpu", 8, None, [0, 1, 2, 3]),
        ("gpu", "auto", 2, [2]),
        ("cpu", 4, None, []),
    ],
)
def test_it_takes_the_gpus_that_training_would(monkeypatch, accelerator, devices, local_rank, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", str(local_rank or 0))
    found = preparing._devices({"accelerator": accelerator, "devices": devices}, is_launched=local_rank is not None)
    assert found == ([f"cuda:{index}" for index in expected] or ["cpu"])


@pytest.mark.slow
def test_two_devices_write_the_cache_of_one(tmp_path, monkeypatch):
    project = Project(tmp_path)
    project.prepare()
    alone = {file: load(file.read_bytes()) for file in project.entries()}
    for file in alone:
        file.unlink()
    monkeypatch.setattr(preparing, "_devices", lambda *args, **kwargs: ["cpu", "cpu:0"])
    assert project.prepare() == EVERYTHING
    torch.testing.assert_close({file: load(file.read_bytes()) for file in project.entries()}, alone, rtol=0, atol=0)
    assert project.cached().usable(entries := project.cached().read_manifest()) == entries


@pytest.mark.slow
def test_a_failure_on_another_device_is_an_error():
    with pytest.raises(RunError, match="failed on cpu:1"), preparing._helpers(["--no-such-flag"], ["cpu", "cpu:1"]):
        pass


def test_encoding_goes_on_while_results_are_written_and_a_failed_write_is_raised(tmp_path, monkeypatch):
    cache, output, written, second_is_encoded = Project(tmp_path).cached(), torch.zeros(1), {}, threading.Event()
    wanted = {f"latents/{n}": ("clip", lambda n=n: n) for n in (1, 2)}

    def encode(n):
        output.fill_(n)
        if n == 2:
            second_is_encoded.set()
        return output

    def write(self, name, tensor):
        assert second_is_encoded.wait(30)
        written[name] = tensor.item()

    monkeypatch.setattr(LatentCache, "write", write)
    cache.fill("clips", wanted, encode, (0, 1))
    assert written == {"latents/1": 1, "latents/2": 2}
    monkeypatch.setattr(LatentCache, "write", lambda *args: open(tmp_path / "no/such/folder", "wb"))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        cache.fill("clips", wanted, encode, (0, 1))
