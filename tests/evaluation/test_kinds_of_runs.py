"""Evaluating policies, post-training runs with a latent cache, and runs on several ranks."""

import shutil

import numpy as np
import pytest

from lightning_cosmos import InputError, build
from lightning_cosmos.robots import load_policy
from lightning_cosmos.runs import evaluate_runs, export_run
from tests import post_training
from tests.commands import arguments, column, cosmos, fit
from tests.evaluation.test_evaluate import QUICK, Page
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
    (alone,) = evaluate_runs(tmp_path / "export", overrides={"data.root": run / "reach-10", "data.max_val_samples": 40})
    assert (alone["samples"], alone["files"]) == (40, 10)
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


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_log_the_scores_of_one(tmp_path, dino, layout):
    changes = {"data.val_fraction": 0.25, "model.val_noise_levels": 2, "trainer.max_steps": 2, "preview": None}
    changes["evaluation"] = {"samples": 5, "steps": 2, "features": dino}  # four clips and an image
    fit(tmp_path / "one", changes)
    cosmos(arguments(tmp_path / "two", changes, layout))
    for key in ("val/loss_stderr", "eval/val_loss", "eval/psnr", "eval/ssim_stderr", "eval/dino_frechet"):
        assert list(column(tmp_path / "one", key)) == [0, 2]
        assert column(tmp_path / "two", key) == pytest.approx(column(tmp_path / "one", key), rel=1e-3)
    sources = Page(tmp_path / "two/evaluations/iter_000000002.html").sources
    assert [source[5:10] for source in sources] == ["video"] * 8 + ["image"] * 2
