"""Whatever happens to the files, the disk or the cache, `prepare` says so, and a second run gives a right cache."""

import hashlib
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from lightning_cosmos import storage
from lightning_cosmos.cli.main import main
from lightning_cosmos.data.folders.cache import LatentCache
from lightning_cosmos.data.folders.index import scan
from lightning_cosmos.data.folders.samples import ClipSettings, FileSamples
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.errors import InputError, RunError
from tests.media.clips import add_clean_aperture, damage, numbered, write_animation, write_clip, write_image
from tests.post_training import cosmos, refusal


class Project:
    def __init__(self, folder):
        self.root, self.cache = folder / "clips", folder / "cache"
        self.clip = write_clip(self.root / "a.mp4", numbered(6))
        write_image(self.root / "b.png")
        (self.root / "a.txt").write_text("a cat")
        self.options = ["--config=quickstart", f"--data.root={self.root}", f"--data.cache={self.cache}"]
        self.options += ["--data.num_frames=3", "--data.num_workers=0", f"--trainer.default_root_dir={folder}/run"]

    def prepare(self):
        cosmos("prepare", *self.options)
        return {str(file.relative_to(self.cache)): file.read_bytes() for file in self.cache.rglob("*.*")}

    def assert_recovers(self):
        """To the tensors of a cache that met no trouble."""
        recovered = self.prepare()
        shutil.rmtree(self.cache)
        assert not any(name.endswith((".failed", ".partial")) for name in recovered)
        for name, data in self.prepare().items():
            if name.endswith(".json"):
                assert recovered[name] == data
            else:
                assert torch.equal(*(safetensors.torch.load(file)["value"] for file in (data, recovered[name])))

    def opened(self):
        options = json.loads((self.cache / "manifest.json").read_text())["options"]
        settings = ClipSettings(3, options["data.height"], options["data.width"], None, 3)
        return LatentCache(str(self.cache), settings, options["model.tokenizer"], options["model.text_encoder"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("moment", ["before it is read", "as it is read", "half written", "renamed over"])
def test_a_file_replaced_during_prepare_is_not_cached_under_its_old_name(
    project, tmp_path, monkeypatch, capsys, moment
):
    old, new = project.clip.read_bytes(), write_clip(tmp_path / "new.mp4", 255 - numbered(6)).read_bytes()
    owner, name = (LatentCache, "write_manifest") if moment == "before it is read" else (FileSamples, "pixels")
    method = getattr(owner, name)

    def replacing(*arguments):
        monkeypatch.undo()
        if moment == "renamed over":
            os.replace(tmp_path / "new.mp4", project.clip)
        else:
            project.clip.write_bytes(new[:100] if moment == "half written" else new)
        return method(*arguments)

    monkeypatch.setattr(owner, name, replacing)
    message = refusal(capsys, "prepare", *project.options)
    assert f"{project.clip} changed" in message and "run `cosmos prepare` again" in message
    assert len(list(project.cache.glob("latents/*"))) == 1  # the picture's
    project.clip.write_bytes(old)
    project.assert_recovers()


@pytest.mark.parametrize("name", ["a.mp4", "embeddings/a.npy"])
def test_an_object_replaced_on_s3_is_named(project, bucket, monkeypatch, capsys, name):
    (project.root / "embeddings").mkdir()
    np.save(project.root / "embeddings/a.npy", np.ones((2, 64), np.float32))
    for file in project.root.rglob("*.*"):
        storage.copy(file, f"{bucket}/clips/{file.relative_to(project.root)}")
    project.options.append(f"--data.root={bucket}/clips")

    def replacing(*arguments):
        monkeypatch.undo()
        storage.write_bytes(f"{bucket}/clips/{name}", (project.root / name).read_bytes() + bytes(8))
        LatentCache.write_manifest(*arguments)

    monkeypatch.setattr(LatentCache, "write_manifest", replacing)
    assert f"{bucket}/clips/{name} changed" in refusal(capsys, "prepare", *project.options)
    project.assert_recovers()


def test_no_flipped_bit_in_an_entry_reaches_training(project):
    project.prepare()
    cache = project.opened()
    file = project.cache / (name := cache.latent_name(cache.read_manifest()[0], 0))
    data, right = file.read_bytes(), cache.read(name)
    assert torch.equal(safetensors.torch.load_file(file)["value"], right)
    for position in [*range(200), *range(200, len(data), len(data) // 40)]:
        file.write_bytes(damage(data, [(position, data[position] ^ 1 << position % 8)], 1))
        try:
            assert torch.equal(cache.read(name), right)
        except InputError as error:
            assert f"{file} is damaged" in str(error) and "cosmos prepare" in str(error)
    project.assert_recovers()


def test_training_names_a_damaged_entry(project, caplog):
    write_image(project.root / "c.png", numbered(1)[0])
    project.prepare()
    cache = project.opened()
    file = project.cache / cache.latent_name(cache.read_manifest()[1], 0)
    file.write_bytes(damage(data := file.read_bytes(), [(-1, data[-1] ^ 64)], 1))
    cosmos("fit", *project.options, "--trainer.max_steps=2", "--data.image_fraction=1", "--preview=null")
    assert f"{file} is damaged" in caplog.text


def test_a_damaged_list_or_manifest_is_named_and_rewritten(project, capsys):
    project.prepare()
    cache, listing = project.opened(), project.cache / "files/3-0.0.json"
    data = listing.read_bytes()
    edits = ({"frames": "6"}, {"kind": "vide"}, {"fps": "25"}, {"caption": None})
    unsealed = [json.dumps([json.loads(data)[0] | edit]).encode() for edit in edits]
    for broken in [b"", data[:40], bytes(len(data)), b"[1]", b"{}", data.replace(b"a cat", b"a bat"), *unsealed]:
        listing.write_bytes(broken)
        with pytest.raises(InputError, match=f"{listing} is damaged.*cosmos prepare"):
            cache.read_manifest()
    assert f"{listing} is damaged" in refusal(capsys, "fit", *project.options)
    (project.cache / "manifest.json").write_bytes(b'{"format_ver')
    assert f"{project.cache}/manifest.json is missing or damaged" in refusal(capsys, "fit", *project.options)
    project.assert_recovers()


def test_another_programs_manifest_is_left_alone(project, capsys):
    project.cache.mkdir()
    (project.cache / "manifest.json").write_text('{"name": "a web app"}')
    assert "is no cache" in refusal(capsys, "prepare", *project.options)
    assert (project.cache / "manifest.json").read_text() == '{"name": "a web app"}'


def test_a_write_that_fails_names_its_file(project, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (10, 2000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            status = main(["prepare", *project.options])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        message = capsys.readouterr().err
        assert status and f"Cannot write {project.cache}/" in message and "free space" in message
    project.assert_recovers()


def test_demo_data_that_cannot_be_written_names_its_folder(tmp_path):
    (tmp_path / "videos").touch()
    with pytest.raises(RunError, match=f"Cannot write the demo data to {tmp_path} .*free space"):
        write_world(str(tmp_path), 1, 2)


def test_entries_named_by_the_plain_digest_serve_only_files_that_are_read_as_ever(project):
    add_clean_aperture(write_clip(project.root / "cropped.mp4", numbered(3)), 40, 32)
    write_animation(project.root / "moving.avif", numbered(3))
    project.prepare()
    cache, entries = project.opened(), scan(project.root).usable
    for entry in entries:
        plain = entry._replace(digest=hashlib.sha256(Path(project.root, entry.path).read_bytes()).hexdigest()[:16])
        (project.cache / cache.latent_name(entry, 0)).rename(project.cache / cache.latent_name(plain, 0))
    with pytest.raises(InputError, match="stale for 2 of 4 files, such as cropped.mp4"):
        cache.usable(entries)
