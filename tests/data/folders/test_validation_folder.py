"""Validation on a folder of its own and under a seed of its own, and the captions that a cache keeps for previews."""

import shutil

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_cosmos import build
from lightning_cosmos.cli.main import main
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import HashTextEncoder
from tests.commands import arguments, column, fit, options
from tests.data.folders.test_datamodule import make_folder, ready
from tests.media.clips import numbered, write_clip

QUIET = {"preview": None, "trainer.max_steps": 3}


def clips(root, numbers):
    """Different clips under the same few names."""
    root.mkdir(parents=True, exist_ok=True)
    for place, number in enumerate(numbers):
        write_clip(root / f"{place}.mp4", numbered(40, 16, 16)[number : number + 3])
        (root / f"{place}.txt").write_text(f"clip {number}")
    return root


def captions_seen(run, changes):
    trained, validated = set(), set()
    watcher = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, _: trained.update(batch["ai_caption"]),
        on_validation_batch_start=lambda trainer, module, batch, _: validated.update(batch["ai_caption"]),
    )
    trainer, model, data = build("quickstart", options(run, QUIET | {"trainer.callbacks": watcher} | changes))
    trainer.fit(model, datamodule=data)
    return [sorted(int(caption.split()[1]) for caption in seen) for seen in (trained, validated)]


def prepare(run, changes):
    assert main(["prepare", *arguments(run, changes)[1:], "--traceback"]) == 0


@pytest.mark.parametrize("place", ["val", "train/val"])
def test_all_of_the_validation_folder_is_scored_and_none_of_it_trained_on(tmp_path, place):
    folders = {"data.root": clips(tmp_path / "train", range(4)), "data.val_root": clips(tmp_path / place, [7, 8])}
    changes, expected = folders | {"data.val_fraction": 0.5, "data.max_val_files": 1}, [[0, 1, 2, 3], [7, 8]]
    assert captions_seen(tmp_path / "run", changes) == expected
    prepare(tmp_path / "run", changes | {"data.cache": tmp_path / "cache"})
    assert captions_seen(tmp_path / "cached", changes | {"data.cache": tmp_path / "cache"}) == expected
    shutil.rmtree(tmp_path / place)
    assert captions_seen(tmp_path / "bare", {"data.cache": tmp_path / "cache"}) == expected
    for run in ("cached", "bare"):
        assert column(tmp_path / run, "val/loss") == pytest.approx(column(tmp_path / "run", "val/loss"))


def test_a_run_that_gains_a_validation_folder_still_leaves_its_held_out_files_alone(tmp_path, capsys):
    changes = {"data.root": clips(tmp_path / "train", range(4)), "data.val_fraction": 0.5}
    trained, held = captions_seen(tmp_path / "run", changes)
    changes |= {"data.val_root": clips(tmp_path / "val", [9, trained[0]]), "trainer.max_steps": 6}
    assert len(held) == 2 and captions_seen(tmp_path / "run", changes) == [trained, [trained[0], 9]]
    assert "1 of the 2 validation files (1.mp4) are also training files" in capsys.readouterr().err


def test_val_seed_alone_decides_the_files_their_windows_and_their_noise(tmp_path):
    make_folder(tmp_path, clips=8)

    def scored(**options):
        batches = ready(tmp_path, val_fraction=0.5, **options).val_dataloader()
        rows = (zip(batch["sample_path"], batch["sample_seed"], batch["video"], strict=True) for batch in batches)
        return {path: (seed, clip.sum().item()) for row in rows for path, seed, clip in row}

    assert scored(val_seed=5, seed=1) == scored(val_seed=5, seed=2, batch_size=3)
    assert scored(val_seed=5).keys() != scored(val_seed=6).keys()
    assert scored(val_seed=0, seed=1) == scored(seed=0) != scored(seed=1)


def test_previews_get_the_standing_captions_from_the_cache(tmp_path, monkeypatch):
    changes = QUIET | {"data.root": clips(tmp_path / "clips", range(2)), "data.cache": tmp_path / "cache"}
    monkeypatch.setattr(DiffusionModule, "standing_captions", lambda self: ["blurry, dark"])
    prepare(tmp_path / "run", changes)
    monkeypatch.setattr(DiffusionModule, "standing_captions", lambda self: ["blurry, dark", "not cached"])
    trainer, model, data = build("quickstart", options(tmp_path / "run", changes))
    expected = model.embed("blurry, dark")
    monkeypatch.setattr(HashTextEncoder, "encode_one", None)
    trainer.fit(model, datamodule=data)
    standing = data.preview_batch(1)["standing_embeddings"]
    assert list(standing) == ["blurry, dark"] and torch.equal(standing["blurry, dark"], expected)


def test_an_evaluation_needs_only_the_validation_folder(tmp_path, capsys):
    changes = QUIET | {"data.val_root": clips(tmp_path / "val", [7, 8]), "data.demo_files": 0}
    fit(tmp_path / "run", changes | {"data.root": clips(tmp_path / "train", range(2))})
    capsys.readouterr()
    assert main(["validate", str(tmp_path / "run"), "--data.root=null"]) == 0
    said = capsys.readouterr()
    assert f"validation loss {column(tmp_path / 'run', 'val/loss')[3]:.5g}" in said.out + said.err
    assert "Warning" not in said.err
