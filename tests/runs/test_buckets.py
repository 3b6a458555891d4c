"""Real footage of three shapes and three lengths, through the `buckets` overlay."""

import itertools
import json
import os
import shutil
import signal
import sys
from collections import defaultdict

import av
import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image

from lightning_cosmos import build
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.runs import load_module
from tests import post_training, tiny_models
from tests.commands import arguments, assert_same_run, column, cosmos, fit, options
from tests.footage import PHOTOS, footage
from tests.media.clips import write_clip

SHAPES = {"landscape": (128, 72), "square": (72, 72), "portrait": (72, 128)}
LENGTHS = (5, 9, 20)
STEPS = 16


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Two clips of each shape and length. The second portrait one is stored on its side, as a phone stores it."""
    root = tmp_path_factory.mktemp("footage")
    with av.open(str(footage("bikes.mp4"))) as container:
        frames = [frame.to_ndarray(format="rgb24")[::2, ::2] for frame in itertools.islice(container.decode(), 110)]
    for number, (name, length, take) in enumerate(itertools.product(SHAPES, LENGTHS, "ab")):
        clip = np.stack(frames[5 * number : 5 * number + length])[:, : SHAPES[name][1], : SHAPES[name][0]]
        path, is_turned = root / take / f"{name}-{length}.mp4", (name, take) == ("portrait", "b")
        turn = (lambda stream: stream.set_display_rotation(90)) if is_turned else None
        write_clip(path, np.rot90(clip, -1, (1, 2)) if is_turned else clip, prepare=turn)
        path.with_suffix(".txt").write_text(f"bikes {name}")
    return root


@pytest.fixture(scope="module")
def mixed(clips, tmp_path_factory):
    """With photos too."""
    root = shutil.copytree(clips, tmp_path_factory.mktemp("mixed") / "data")
    for name in PHOTOS:
        shutil.copy(footage(name), root)
    return root


def settings(clips):
    data = {"root": str(clips), "num_frames": 13, "height": 32, "width": 32, "val_fraction": 0.2}
    data |= {"bucket_batch_sizes": "auto", "folder_weights": {"a": 2}, "image_fraction": 0.2}
    # Adam would turn rounding in gradients near zero into steps of full size.
    rest = {"trainer.max_steps": STEPS, "trainer.log_every_n_steps": 1, "model.optimizer.eps": 1e-4}
    rest |= {"validation.every_n": 8, "checkpoint.every_n": 3, "preview.num_samples": 3}
    return {f"data.{key}": value for key, value in data.items()} | rest


class Watcher(Callback):
    def __init__(self):
        self.shapes, self.losses = {}, defaultdict(list)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.shapes |= dict.fromkeys(batch["sample_path"], batch["video"].shape[2:])
        frames, height, width = batch["video"].shape[2:]
        self.losses[f"{width}x{height}x{frames}"].append(outputs["loss"].item() * trainer.accumulate_grad_batches)


@pytest.fixture(scope="module")
def unbroken(mixed, tmp_path_factory):
    fit(run := tmp_path_factory.mktemp("unbroken"), settings(mixed), ["buckets"])
    return run


def test_none_is_skipped_under_15_percent_is_cropped_and_check_says_so(clips, tmp_path, capsys):
    changes = settings(clips) | {"data.val_fraction": 0, "data.batch_size": 1, "trainer.accumulate_grad_batches": 2}
    changes |= {"trainer.max_steps": -1, "trainer.max_epochs": 1, "trainer.log_every_n_steps": 3, "preview": None}
    watched = options(tmp_path, changes | {"trainer.callbacks": (watcher := Watcher()), "validation": None})
    trainer, model, data = build(["quickstart", "buckets"], watched)
    trainer.fit(model, datamodule=data)
    capsys.readouterr()
    assert main(["check", *arguments(tmp_path, changes, configs=["buckets"])[1:], "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert len(watcher.shapes) == len(report["usable"]) == 18 and not report["skipped"]
    for file in report["usable"]:
        name, length = file["path"][2:-4].split("-")
        frames, height, width = watcher.shapes[file["path"]]
        scale = max(width / SHAPES[name][0], height / SHAPES[name][1])
        lost = 1 - width * height / (SHAPES[name][0] * SHAPES[name][1] * scale**2)
        assert frames == min(int(length), 13) and lost < 0.15
        assert (file["bucket"], file["cropped"]) == (f"{width}x{height}x{frames}", pytest.approx(lost))
    assert len(watcher.losses) == 9
    for bucket, losses in watcher.losses.items():  # each bucket has had one step, of two micro-batches
        assert list(column(tmp_path, f"train/bucket_loss/{bucket}").values()) == [pytest.approx(np.mean(losses))]


def test_validation_previews_and_sampling_know_the_buckets(unbroken):
    row = [row for row in load_metrics(unbroken) if "val/loss" in row][-1]
    held = [path[2:-4] for path in (unbroken / "held_out.txt").read_text().split()]
    by_bucket = [value for key, value in row.items() if key.startswith("val/bucket_loss/")]
    assert len(by_bucket) == len(held) == 3 and np.mean(by_bucket) == pytest.approx(row["val/loss"])
    with Image.open(unbroken / f"samples/iter_{STEPS:09d}.gif") as preview:
        assert preview.n_frames == 13
        is_drawn = np.abs(np.asarray(preview.convert("RGB"), int) - 128).max(2) > 8
    tiles = np.split(is_drawn, 3, axis=1)
    assert sorted(round(tile.any(0).sum() / tile.any(1).sum(), 2) for tile in tiles) == [0.6, 1, 1.67]
    frames, height, width = load_module(unbroken).generate("bikes", steps=1).shape[2:]
    assert column(unbroken, f"train/bucket_loss/{width}x{height}x{frames}")


class KillOnce(Callback):
    """With SIGKILL, in the middle of a step that lies between two checkpoints."""

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == 7 and not trainer.resuming:
            os.kill(os.getpid(), signal.SIGKILL)


def bucket_losses(run):
    return {(row["global_step"], key): row[key] for row in load_metrics(run) for key in row if "/bucket_loss/" in key}


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(mixed, unbroken, tmp_path):
    changes = settings(mixed) | {"trainer.callbacks+": {"class_path": f"{__name__}.KillOnce"}}
    cosmos(command := arguments(tmp_path, changes, configs=["buckets"]), code=-signal.SIGKILL)
    assert "Resuming from iteration" in cosmos([*command, "--data.num_workers=2"])
    assert_same_run(tmp_path, unbroken)
    assert bucket_losses(tmp_path) == bucket_losses(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_give_the_same_losses(mixed, unbroken, tmp_path, layout):
    changes = settings(mixed) | {"data.batch_size": 1, "trainer.accumulate_grad_batches": 2}
    cosmos(arguments(tmp_path, changes, layout, ["buckets"]))
    assert_same_run(tmp_path, unbroken, 1e-4)
    torch.testing.assert_close(bucket_losses(tmp_path), bucket_losses(unbroken), rtol=1e-5, atol=0)


def test_a_run_can_take_up_buckets_and_drop_them(clips, tmp_path):
    changes = settings(clips) | {"preview": None, "validation": None, "data.num_frames": 5}
    for steps, configs in ((2, []), (4, ["buckets"]), (6, [])):
        fit(tmp_path, changes | {"trainer.max_steps": steps}, configs)
    assert list(column(tmp_path, "train/loss")) == [1, 2, 3, 4, 5, 6]
    assert {step for step, _ in bucket_losses(tmp_path)} == {3, 4}


def test_the_cache_holds_each_bucket_and_shares_entries_with_plain_runs(clips, tmp_path, capsys):
    root, cache = shutil.copytree(clips / "b", tmp_path / "clips"), tmp_path / "cache"
    data = {"cache": cache, "width": 64, "height": 32, "clip_stride": None}
    plain = post_training.flags(
        tiny_models.write_pipeline(tmp_path / "base"), root, data=data, trainer={"max_steps": 9}
    )
    bucketed = [*plain, "--config=buckets"]
    post_training.cosmos("prepare", *plain)
    refusal = post_training.refusal(capsys, "fit", *bucketed, f"--trainer.default_root_dir={tmp_path}/stale")
    assert "data.buckets was None and is auto" in refusal
    post_training.cosmos("prepare", *bucketed)
    assert "Clips and images: 3 cached already, 9 to encode" in capsys.readouterr().out  # 20 frames make two clips
    direct = post_training.fit(tmp_path / "direct", [*bucketed, "--data.cache=null", "--data.clip_stride=9"])
    shutil.rmtree(root)
    cached = post_training.fit(tmp_path / "cached", [*bucketed, "--data.root=null"])
    assert len({key for _, key in bucket_losses(cached) if key.startswith("train/")}) == 6
    torch.testing.assert_close(bucket_losses(cached), bucket_losses(direct), rtol=1e-5, atol=0)
    post_training.fit(tmp_path / "plain", [*plain, "--data.root=null", "--trainer.max_steps=1"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems name files in Unicode in any locale")
def test_an_accented_folder_weight_in_an_ascii_locale_names_the_remedy(tmp_path):
    (config := tmp_path / "mine.yaml").write_text("data: {folder_weights: {café: 2}}", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Set PYTHONUTF8=1" in cosmos(["check", tmp_path, f"--config={config}"], code=2, env=locale)
