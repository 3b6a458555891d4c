import itertools
from collections import Counter

import pytest
import torch

from lightning_cosmos.data import FolderDataModule
from lightning_cosmos.errors import RunError
from tests.commands import column, fit
from tests.media.clips import numbered, numbers_of, write_clip, write_image


def make_folder(root, clips=0, images=0, captions=True):
    root.mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        write_clip(root / f"clip{number}.mp4", numbered(12))
    for number in range(images):
        write_image(root / f"image{number}.png")
    for path in list(root.iterdir()) if captions else ():
        path.with_suffix(".txt").write_text(f"about {path.stem}")
    return root


def ready(root, **options):
    data = FolderDataModule(root, **{"num_frames": 4, "height": 48, "width": 64, **options})
    data.setup()
    return data


def test_batches_are_consecutive_frames_with_their_captions(tmp_path):
    data = ready(make_folder(tmp_path, 3, 2), batch_size=5, image_fraction=0.25)
    batches = list(itertools.islice(data.train_dataloader(), 16))
    assert ["images" in batch for batch in batches] == [False, False, False, True] * 4
    assert (batches[3]["images"].shape, batches[0]["video"].shape) == ((5, 3, 48, 64), (5, 3, 4, 48, 64))
    starts = Counter()
    for batch in batches:
        assert batch["ai_caption"] == [f"about {path.partition('.')[0]}" for path in batch["sample_path"]]
        for clip in batch.get("video", ()):
            first, *rest = numbers_of(clip.permute(1, 2, 3, 0).numpy())
            assert rest == [first + 1, first + 2, first + 3]
            starts[first] += 1
    assert sorted(starts) == list(range(9))


def test_the_validation_split_is_fixed_and_apart(tmp_path):
    make_folder(tmp_path, images=20)
    first, other_seed = (ready(tmp_path, val_fraction=0.25, batch_size=3, seed=seed) for seed in (0, 1))
    held = [path for batch in first.val_dataloader() for path in batch["sample_path"]]
    assert len(held) == 5 and held == [path for batch in other_seed.val_dataloader() for path in batch["sample_path"]]
    trained = {path for batch in itertools.islice(first.train_dataloader(), 10) for path in batch["sample_path"]}
    assert len(trained) == 15 and not trained & set(held)
    assert next(iter(first.val_dataloader()))["sample_seed"] == next(iter(first.val_dataloader()))["sample_seed"]


@pytest.mark.parametrize("contents", [{"clips": 1}, {"images": 1}, {"clips": 2, "images": 1, "captions": False}])
def test_small_and_lopsided_folders_train(tmp_path, contents):
    fit(tmp_path / "run", {"data.root": make_folder(tmp_path / "data", **contents), "data.image_fraction": 0.5})
    kinds = {"clips": "train/video_loss", "images": "train/image_loss"}
    assert {kind for kind, key in kinds.items() if column(tmp_path / "run", key)} == contents.keys() & kinds.keys()


def test_max_epochs_counts_passes_over_the_files(tmp_path):
    changes = {
        "data.root": make_folder(tmp_path / "data", images=8),
        "trainer.max_steps": -1,
        "trainer.log_every_n_steps": 1,
    }
    for epochs in (2, 2, 3):
        fit(tmp_path / "run", changes | {"trainer.max_epochs": epochs})
        assert list(column(tmp_path / "run", "epoch").values()) == [0, 0, 1, 1, 2, 2][: 2 * epochs]


def test_a_file_that_fails_is_replaced_the_same_way_every_time(tmp_path):
    data = ready(make_folder(tmp_path, images=5), batch_size=5, frame_cache_mb=0)
    (tmp_path / "image2.png").write_bytes(b"no longer a picture")
    first, again = (next(iter(data.train_dataloader())) for _ in range(2))
    assert "image2.png" not in first["sample_path"] and first["sample_path"] == again["sample_path"]
    assert {path for path, _ in first["replaced_samples"]} == {"image2.png"}
    assert torch.equal(first["images"], again["images"])


def test_failures_are_counted_and_too_many_stop_the_run(tmp_path, monkeypatch, capsys):
    root, set_up = make_folder(tmp_path / "data", images=8), FolderDataModule.setup

    def fit_while_losing(name, *files):
        def lose_after_the_scan(self, stage):
            set_up(self, stage)
            for file in files:
                (root / file).unlink()

        monkeypatch.setattr(FolderDataModule, "setup", lose_after_the_scan)
        fit(tmp_path / name, {"data.root": root})

    fit_while_losing("one", "image0.png")
    assert min(column(tmp_path / "one", "data/replaced_samples").values()) >= 1
    assert capsys.readouterr().err.count("image0.png failed") == 1
    with pytest.raises(RunError, match="2 of 7 files have failed"):
        fit_while_losing("two", "image1.png", "image2.png")


def test_the_folder_may_be_on_s3(tmp_path, bucket):
    from lightning_cosmos import storage

    for path in make_folder(tmp_path / "data", 2, 1).iterdir():
        storage.copy(path, f"{bucket}/{path.name}")
    for name, root, workers in (("local", tmp_path / "data", 0), ("remote", bucket, 1)):
        fit(tmp_path / name, {"data.root": root, "data.num_workers": workers})
    assert column(tmp_path / "remote", "train/loss") == column(tmp_path / "local", "train/loss")


def test_entries_that_are_dropped_after_setup_are_not_trained_on(tmp_path):
    data = ready(make_folder(tmp_path, 4))
    data.train_entries["video"] = [entry for entry in data.train_entries["video"] if entry.path == "clip2.mp4"]
    assert {batch["sample_path"][0] for batch in itertools.islice(data.train_dataloader(), 8)} == {"clip2.mp4"}
