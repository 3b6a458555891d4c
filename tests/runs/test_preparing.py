import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_cosmos import storage
from lightning_cosmos.data.folders.cache import LatentCache
from lightning_cosmos.data.folders.samples import ClipSettings, FileSamples
from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import T5TextEncoder, WanTokenizer
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile
from tests.media.clips import numbered, write_clip
from tests.post_training import cosmos, fit, flags, losses, refusal, write_footage
from tests.tiny_models import write_pipeline


class Project:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.base, self.root = write_pipeline(folder / "base"), write_footage(folder / "footage")
        self.options = [*flags(self.base, self.root), f"--data.cache={self.cache}"]
        self.fit = ["fit", *self.options, f"--trainer.default_root_dir={folder}/run"]

    def entries(self):
        return {file: file.stat().st_ino for file in self.cache.rglob("*.safetensors")}

    def prepare(self, *options):
        """The kinds of the entries that this call wrote."""
        before = self.entries().items()
        cosmos("prepare", *self.options, *options)
        return sorted(file.parent.name for file, _ in self.entries().items() - before)

    def cached(self, num_frames=9):
        encoders = (kind(source=str(self.base), dtype=dtype).fingerprint() for kind, dtype in ENCODERS)
        return LatentCache(str(self.cache), ClipSettings(num_frames, 32, 32, None, 9), *encoders)


ENCODERS = ((WanTokenizer, "float32"), (T5TextEncoder, "bfloat16"))
EVERYTHING = ["latents"] * 4 + ["text"] * 4  # with the negative prompt


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_cache_gives_the_same_losses_without_encoders_or_footage(project, tmp_path, bucket):
    direct = losses(fit(tmp_path / "direct", [*project.options, "--data.cache=null", "--data.batch_size=2"]))
    remote = [*project.options, f"--data.cache={bucket}/cache", "--data.batch_size=2"]
    cosmos("prepare", *remote, "--data.num_workers=1")
    assert len(storage.list_names(f"{bucket}/cache/latents")) == 4
    for folder in (project.root, *(project.base / part for part in ("vae", "text_encoder", "tokenizer"))):
        shutil.rmtree(folder)
    torch.testing.assert_close(losses(fit(tmp_path / "cached", [*remote, "--data.root=null"])), direct)


def test_changes_are_noticed_and_only_they_are_encoded_again(project, capsys):
    assert "Run `cosmos prepare`" in refusal(capsys, *project.fit)
    assert project.prepare() == EVERYTHING
    (project.root / "metas/long.txt").write_text("a cat goes past")
    assert "stale for 1 of 3 files, such as videos/long.mp4" in refusal(capsys, *project.fit)
    assert project.prepare() == ["text"]
    write_clip(project.root / "videos/short.mp4", numbered(9), fps=10)
    assert "stale for 1 of 3 files, such as videos/short.mp4" in refusal(capsys, *project.fit)
    assert project.prepare() == ["latents"]
    assert "data.width was 32 and is 48" in refusal(capsys, *project.fit, "--data.width=48")


def test_every_setting_that_changes_an_entry_changes_its_name(project):
    project.prepare()
    good = project.cached()
    entries, (vae, t5) = good.read_manifest(), (good.options[f"model.{n}"] for n in ("tokenizer", "text_encoder"))
    assert good.usable(entries) == entries
    base = str(project.base)
    for settings, tokenizer, text_encoder in [
        (ClipSettings(5, 32, 32, None, 9), vae, t5),
        (ClipSettings(9, 16, 32, None, 9), vae, t5),
        (ClipSettings(9, 32, 32, 12.0, 9), vae, t5),
        (ClipSettings(9, 32, 32, None, 3), vae, t5),
        (good.settings, WanTokenizer(source=base, dtype="bfloat16").fingerprint(), t5),
        (good.settings, WanTokenizer(source=f"{base}2").fingerprint(), t5),
        (good.settings, vae, T5TextEncoder(source=base, dtype="bfloat16", max_length=8).fingerprint()),
    ]:
        with pytest.raises(InputError, match="missing or stale.* was .* and is "):
            LatentCache(good.folder, settings, tokenizer, text_encoder).usable(entries)


def test_other_spellings_of_the_same_inputs_are_not_stale(project, monkeypatch):
    project.prepare()
    monkeypatch.chdir(project.folder)
    shutil.copytree(project.root, "copy", copy_function=shutil.copy)
    assert project.prepare("--model.pretrained=./base/", "--data.root=copy", "--config=ddp") == []


def test_a_second_length_leaves_the_first_whole(project):
    project.prepare()
    assert project.prepare("--data.num_frames=13") == ["latents"]
    assert [len(project.cached(frames).read_manifest()) for frames in (9, 13)] == [3, 2]
    with pytest.raises(InputError, match="data.num_frames was 13 and is 5"):
        project.cached(5).read_manifest()


def test_an_outage_stops_it_and_it_resumes(project, monkeypatch, capsys):
    pixels = FileSamples.pixels

    def failing(self, entry, start):
        if start:
            raise UnavailableFile("cannot be read")
        return pixels(self, entry, start)

    with monkeypatch.context() as patch:
        patch.setattr(FileSamples, "pixels", failing)
        assert "videos/long.mp4 cannot be read" in refusal(capsys, "prepare", *project.options)
    assert "not finished" in refusal(capsys, *project.fit)
    assert project.prepare() == ["latents"] * 2


def test_a_file_that_does_not_decode_is_left_out_by_name(project, monkeypatch, caplog):
    pixels = FileSamples.pixels

    def failing(self, entry, start):
        if start:
            raise UnreadableFile("is damaged")
        return pixels(self, entry, start)

    monkeypatch.setattr(FileSamples, "pixels", failing)
    project.prepare()
    assert "videos/long.mp4: is damaged" in caplog.text
    cache = project.cached()
    assert [entry.path for entry in cache.usable(cache.read_manifest())] == ["images/cat.png", "videos/short.mp4"]
    assert "could not read: videos/long.mp4" in caplog.text


def test_shards_do_each_entry_once(project, monkeypatch):
    project.options.append("--data.clip_stride=1")  # enough entries that neither share is empty
    project.options.append("--data.num_frames=1")
    shares = [project.prepare("--shard=0", "--num_shards=2")]
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a"}.items():
        monkeypatch.setenv(name, value)
    shutil.rmtree(project.cache)  # or it would pass over the first share anyway
    shares.append(project.prepare())
    assert sorted(shares[0] + shares[1]) == ["latents"] * (18 + 9 + 1) + ["text"] * 4 and all(shares)


def test_damaged_and_newer_caches(project, capsys):
    project.prepare()
    cache = project.cached()
    entry = cache.read_manifest()[0]
    (project.cache / cache.latent_name(entry, 0)).write_bytes(b"cut short")
    with pytest.raises(InputError, match="is damaged.*cosmos prepare"):
        cache.load(entry, 0)
    with pytest.raises(InputError, match="NaN or infinity"):
        cache.write("text/a.safetensors", torch.tensor([float("inf")]))
    (project.cache / "manifest.json").write_text(json.dumps({"format_version": 2}))
    for command in (project.fit, ["prepare", *project.options]):
        assert "format version 2. Upgrade" in refusal(capsys, *command)


def test_a_version_1_cache_still_trains(tmp_path):
    """Never write this fixture again: users keep such caches. Its encoders are named, and exist nowhere."""
    model = {"tokenizer.source": "/models/tiny", "text_encoder.source": "/models/tiny"}
    cache = Path(__file__).parent.parent / "released/cache_v1"
    options = flags(write_pipeline(tmp_path / "base"), None, model=model, data={"cache": cache})
    assert losses(fit(tmp_path / "run", options)).isfinite().all()
