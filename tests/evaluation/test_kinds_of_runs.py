"""Evaluating policies, post-training runs with a latent cache, buckets, and runs on several ranks."""

import base64
import io
import shutil

import av
import numpy as np
import pytest

from lightning_cosmos import InputError, build
from lightning_cosmos.robots import load_policy
from lightning_cosmos.runs import evaluate_runs, export_run
from tests import post_training
from tests.commands import arguments, column, cosmos, fit
from tests.evaluation.test_evaluate import QUICK, Page
from tests.media.clips import numbered, write_clip, write_image
from tests.released.test_stored import RELEASE
from tests.robots import runs as policies
from tests.tiny_models import write_pipeline


def test_a_policys_errors_are_those_of_its_predictions(tmp_path):
    changes = {"data.val_seed": 0, "data.val_fraction": 0.3, "trainer.max_steps": 2}
    run = policies.fit(tmp_path / "run", changes | {"evaluation": {"samples": 0}})
    larger = policies.fit(tmp_path / "larger", changes | {"data.height": 24, "data.width": 24})
    result, exported, other = evaluate_runs(run, export_run(run, tmp_path / "export"), larger)

    policy, data, errors = load_policy(run), build(run / "config.yaml").data, []
    data.root = data.roots = [str(run / "reach-10")]
    data.setup()
    (camera,), (state,) = policy.robot.cameras, policy.robot.state
    for batch in data.val_dataloader():
        for row, seed in enumerate(batch["sample_seed"]):
            picture, task = batch["video"][row, :, 0].permute(1, 2, 0).numpy(), batch["ai_caption"][row]
            predicted = policy.predict({camera: picture, state: batch["proprio"][row, 0], "task": task}, seed=seed)
            errors.append(predicted["actions"] - batch["actions"][row].numpy())
    errors = np.abs(errors)
    expected = {"action_mae": errors.mean(), "action_mse": (errors**2).mean(), "first_action_mae": errors[:, 0].mean()}
    for scores in (result, exported, {name: column(run, f"eval/{name}")[2] for name in expected}):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    (alone,) = evaluate_runs(tmp_path / "export", overrides={"data.root": run / "reach-10", "data.max_val_samples": 20})
    assert (alone["samples"], alone["files"]) == (20, 3)  # those that its run held out
    assert (result["samples"], result["files"], result["psnr"]) == (6, 3, None)
    assert other["against"][0]["action_mae"]["low"] is not None and other["options"]["data.height"] == 24


@pytest.mark.slow
def test_a_lora_run_from_a_cache_against_its_base(tmp_path, clips):
    base, root = write_pipeline(tmp_path / "base"), shutil.copytree(clips, tmp_path / "clips")
    data = {"cache": tmp_path / "cache", "num_frames": 5, "clip_stride": 5, "val_fraction": 0.15, "val_seed": 0}
    flags = post_training.flags(base, root, data=data, model={"lora.rank": 2, "val_noise_levels": 2})
    flags += ["--validation.on_start=true", "--preview=null"]
    post_training.cosmos("prepare", *flags)
    run = post_training.fit(tmp_path / "run", [*flags, "--evaluation={steps: 2, samples: 3, features: null}"])

    before, after = evaluate_runs(run, base=True, **QUICK)
    assert {0: before["val_loss"], 4: after["val_loss"]} == pytest.approx(column(run, "val/loss"), rel=1e-3)
    named, _ = evaluate_runs(base, run, **QUICK)
    assert (named["val_loss"], named["psnr"]) == pytest.approx((before["val_loss"], before["psnr"]), rel=1e-5)
    small = {
        f"data.{name}": value for name, value in {"root": root, "num_frames": 1, "height": 32, "width": 32}.items()
    }
    (released,) = evaluate_runs(base, overrides=small | {"data.max_val_files": 2}, noise_levels=1, **QUICK)
    assert (released["generated"], released["psnr"]) == (2, None) and released["val_loss"] > 0
    assert evaluate_runs(run, dtype="bfloat16", **QUICK)[0]["val_loss"] == pytest.approx(after["val_loss"], rel=0.05)
    with pytest.raises(InputError, match="given_frames is 2; use 1, 5"):
        evaluate_runs(run, given_frames=2)

    shutil.rmtree(root)
    (cached,) = evaluate_runs(run, **QUICK)
    assert "the tokenizer's decoding" in cached["notes"][0] and not after["notes"]
    assert cached["psnr"] == pytest.approx(column(run, "eval/psnr")[4], rel=1e-5) != after["psnr"]


def test_runs_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    with pytest.raises(InputError, match="is gone. Give its place"):
        evaluate_runs("flow", "lora")
    base, lora, edm = evaluate_runs("lora", "edm", base=True, pretrained="exports/diffusers", samples=0)
    assert base["val_loss"] != lora["val_loss"] and lora["against"][0]["val_loss"]["difference"] is not None
    assert edm["against"][1]["val_loss"]["verdict"] == "not comparable" and len(edm["notes"]) == 0


def test_a_run_of_the_first_release_is_not_credited_with_another_split(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    assert evaluate_runs("edm", samples=0)[0]["notes"] == []
    (note,) = evaluate_runs("edm", overrides={"data.val_fraction": 0.9}, samples=0)[0]["notes"]
    assert note.startswith("edm ") and "For scores on unseen data" in note


def test_the_base_is_found_from_another_folder(tmp_path, monkeypatch, clips):
    write_pipeline(tmp_path / "models/base")  # spelt like a Hugging Face id
    monkeypatch.chdir(tmp_path)
    settings = {"data": {"num_frames": 5, "val_fraction": 0.1}, "model": {"lora.rank": 2}, "trainer": {"max_steps": 1}}
    flags = [*post_training.flags("models/base", clips, **settings), "--preview=null"]
    post_training.fit("runs/first", flags)
    post_training.fit("runs/second", [*flags, "--model.init_from=runs/first", "--model.init_from_ema=true"])
    monkeypatch.chdir(tmp_path / "runs")
    base, second, first = evaluate_runs("second", "first", base=True, samples=0, noise_levels=1)
    assert base["val_loss"] == pytest.approx(first["val_loss"], rel=1e-6) != second["val_loss"]


def test_a_validation_folder_moves_with_the_data_that_holds_it(tmp_path, clips):
    root = shutil.copytree(clips, tmp_path / "clips")
    (root / "val").mkdir()
    for file in sorted(root.glob("bike*"))[:4]:
        file.rename(root / "val" / file.name)
    fit(tmp_path / "run", {"data.root": root, "data.val_root": root / "val", "trainer.max_steps": 1, "preview": None})
    (before,) = evaluate_runs(tmp_path / "run", samples=0)
    (after,) = evaluate_runs(tmp_path / "run", overrides={"data.root": root.rename(tmp_path / "moved")}, samples=0)
    assert after["by_file"] == before["by_file"] and (after["files"], after["notes"]) == (2, [])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, dino):
    """Options that validate on clips of three shapes and lengths and an image, and a run of one rank with them."""
    folder = tmp_path_factory.mktemp("mixed")
    for number, (frames, height, width) in enumerate([(3, 32, 64), (2, 64, 32), (3, 32, 32), (3, 32, 64)]):
        write_clip(folder / f"clips/{number}.mp4", numbered(20, height, width)[5 * number :][:frames])
    write_image(folder / "clips/cat.png")
    changes = {"data.root": folder / "clips", "data.height": 16, "data.width": 16, "model.val_noise_levels": 2}
    changes |= {"trainer.max_steps": 1, "preview": None, "evaluation": {"samples": 5, "steps": 2, "features": dino}}
    fit(folder / "run", changes, ["buckets"])
    return changes, folder / "run"


def test_each_clip_is_generated_at_its_buckets_size(mixed, dino, tmp_path):
    _, run = mixed
    (result,) = evaluate_runs(run, out=tmp_path / "page.html", samples=5, steps=2, features=dino)
    assert [file for file, scores in result["by_file"].items() if "psnr" not in scores] == ["cat.png"]
    assert result["dino_kernel"] == pytest.approx(column(run, "eval/dino_kernel")[1], rel=1e-5)
    shapes = []
    for source in Page(tmp_path / "page.html").sources:
        with av.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) as container:
            frames = list(container.decode(video=0))
        shapes.append((len(frames), np.sign(frames[0].width - frames[0].height)))
    assert shapes[::2] == shapes[1::2] and sorted(shapes[::2]) == [(1, 1), (2, -1), (3, 0), (3, 1), (3, 1)]


def test_a_checkpoint_outside_its_run_keeps_its_buckets(mixed, tmp_path):
    changes, run = mixed
    lone = shutil.copy(run / "checkpoints/iter_000000001.ckpt", tmp_path / "lone.ckpt")
    (result,) = evaluate_runs(lone, overrides={"data.root": changes["data.root"]}, samples=0)
    assert result["val_loss"] == pytest.approx(column(run, "val/loss")[1], rel=1e-5) and result["files"] == 5


def test_the_buckets_overlay_changes_the_data_of_a_run(mixed, tmp_path):
    changes, _ = mixed
    fit(tmp_path, changes | {"evaluation": None})
    options = {"data.buckets": "auto", "data.bucket_frames": "auto"}
    (plain,), (result,) = evaluate_runs(tmp_path, samples=0), evaluate_runs(tmp_path, config="buckets", samples=0)
    assert result["by_file"] == evaluate_runs(tmp_path, overrides=options, samples=0)[0]["by_file"]
    assert (plain["files"], result["files"]) == (4, 5)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_log_the_scores_of_one(mixed, tmp_path, layout):
    changes, alone = mixed
    cosmos(arguments(tmp_path, changes, layout, ["buckets"]))
    for key in ("val/loss_stderr", "eval/val_loss", "eval/psnr", "eval/ssim_stderr", "eval/dino_frechet"):
        assert list(column(alone, key)) == [0, 1]
        assert column(tmp_path, key) == pytest.approx(column(alone, key), rel=1e-3)
    assert len(Page(tmp_path / "evaluations/iter_000000001.html").sources) == 10
