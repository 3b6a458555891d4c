import json
import shutil
import signal

import numpy as np
import pytest
import torch

from lightning_cosmos import InputError, RunError, build
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import EpisodeDataModule, write_episodes
from lightning_cosmos.networks import HashTextEncoder
from lightning_cosmos.robots import Rollouts, load_policy, roll_out
from tests.commands import column, cosmos, started, wait_for
from tests.data.episodes import builders
from tests.robots.runs import SMALL, arguments, fit, observation

ROLLOUTS = {
    "trainer.callbacks": [
        {"class_path": "lightning_cosmos.robots.Rollouts", "init_args": {"every_n": 3, "episodes": 3, "max_steps": 6}}
    ]
}
MIXED = {"data.demonstrations_as_rollouts": True, "data.past_frames": 1, "data.past_states": 2}


def assert_same(actual, expected, tolerance=0.0):
    ours, theirs, close = load_checkpoint(actual), load_checkpoint(expected), {"rtol": tolerance, "atol": tolerance}
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(dict(ours[key]), dict(theirs[key]), **close)
    for key in ("loss", "demo_sample_action_l1_loss", "value_function_sample_value_mse_loss"):
        assert column(expected, f"train/{key}")
        torch.testing.assert_close(column(actual, f"train/{key}"), column(expected, f"train/{key}"), **close)
    last = theirs["global_step"]
    torch.testing.assert_close(column(actual, "val/loss")[last], column(expected, "val/loss")[last], **close)


def test_a_run_resumes_exactly_with_other_workers_and_with_rollouts_and_previews(tmp_path):
    fit(tmp_path / "unbroken", MIXED)
    fit(tmp_path / "resumed", MIXED | {"trainer.max_steps": 3})
    fit(tmp_path / "resumed", MIXED | ROLLOUTS | {"data.num_workers": 2, "preview": "SamplePreview"})
    assert_same(tmp_path / "resumed", tmp_path / "unbroken")
    assert {path.parent.name for path in (tmp_path / "resumed").glob("*/iter_000000006.gif")} == {"rollouts", "samples"}
    alone = roll_out(load_policy(tmp_path / "resumed"), episodes=3, max_steps=6)
    assert column(tmp_path / "resumed", "rollout/mean_steps") == {6: alone["mean_steps"]}


@pytest.mark.slow
def test_a_killed_run_gives_the_same_losses(tmp_path):
    settings = MIXED | {"trainer.max_steps": 60, "validation.every_n": 20, "checkpoint.every_n": 7}
    fit(tmp_path / "unbroken", settings)
    with started("-m", "lightning_cosmos", *arguments(tmp_path / "killed", settings)) as process:
        wait_for(lambda: list(tmp_path.glob("killed/checkpoints/*.ckpt")), process)
        process.send_signal(signal.SIGKILL)
    assert load_checkpoint(tmp_path / "killed")["global_step"] < 60
    assert_same(fit(tmp_path / "killed", settings), tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("layout, more", [("ddp", {"model.future_pictures": False}), ("fsdp", {})])
def test_two_ranks_give_the_losses_of_one(tmp_path, layout, more):
    fit(tmp_path / "single", settings := MIXED | ROLLOUTS | more)
    for steps in (4, 6):
        cosmos(arguments(tmp_path / layout, settings | {"trainer.max_steps": steps}, layout))
    assert_same(tmp_path / layout, tmp_path / "single", 1e-4)
    assert list(column(tmp_path / layout, "rollout/success_rate")) == [3, 4, 6]
    actions = [load_policy(tmp_path / name).predict(observation())["actions"] for name in (layout, "single")]
    np.testing.assert_allclose(*actions, atol=1e-3)


@pytest.mark.slow
def test_the_quickstart_learns_its_task(tmp_path):
    short = ["--trainer.max_steps=1000", "--model.scheduler.cycle_lengths=1000", "--model.future_pictures=false"]
    assert main(["fit", "--config=policy_quickstart", f"--trainer.default_root_dir={tmp_path}", *short]) == 0
    assert roll_out(load_policy(tmp_path))["success_rate"] > 0.6  # going to any disc would give a third


def test_a_run_keeps_its_statistics_and_refuses_other_frames(tmp_path, capsys):
    root = builders.write_lerobot(tmp_path / "data", dtype="image")
    before = load_policy(fit(tmp_path / "run", {"data.root": root, "trainer.max_steps": 2})).robot.statistics
    builders.write_lerobot(root, (6, 5, 7, 9), dtype="image")
    assert load_policy(fit(tmp_path / "run", {"data.root": root})).robot.statistics == before
    for change, message in (({"data.chunk_size": 2}, "chunk_size was 4"), ({"model.value": False}, "value was True")):
        assert main(arguments(tmp_path / "run", {"data.root": root, "trainer.max_steps": 8} | change)) == 2
        assert message in capsys.readouterr().err

    start = {"data.root": builders.write_lerobot(tmp_path / "far", dtype="image", first=50), "trainer.max_steps": 1}
    start["model.init_from"] = tmp_path / "run"
    assert load_policy(fit(tmp_path / "kept", start)).robot.statistics == before
    assert "keep_statistics false" in capsys.readouterr().err
    assert load_policy(fit(tmp_path / "own", start | {"model.keep_statistics": False})).robot.statistics != before


def test_roots_may_be_a_list_and_check_takes_the_config(tmp_path, capsys):
    roots = [str(builders.write_lerobot(tmp_path / name, dtype="image")) for name in "ab"]
    fit(tmp_path / "run", {"data.root": roots, "data.weights": [1, 2], "data.val_fraction": 0, "trainer.max_steps": 1})
    assert "6 episodes (36 steps)" in capsys.readouterr().out
    assert main(["validate", str(tmp_path / "run")]) == 0 and "validation loss" in capsys.readouterr().out
    assert (
        main(["check", roots[0], "--config=policy_quickstart", "--data.cameras=[observation.images.top]", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["cameras"] == ["observation.images.top"]


def test_a_prepared_cache_gives_the_same_run_without_decoding_or_encoding(tmp_path, monkeypatch, capsys):
    root = builders.write_lerobot(tmp_path / "data")
    plain = MIXED | {"data.root": root, "data.frame_cache_mb": 0}
    cached = plain | {"data.cache": tmp_path / "cache", "data.cache_frames": True}
    fit(tmp_path / "plain", plain)
    assert main(arguments(tmp_path / "run", cached)) == 2 and "cosmos prepare" in capsys.readouterr().err
    assert main(arguments(tmp_path / "run", cached, command="prepare")) == 0

    damaged = next((tmp_path / "cache/frames").iterdir())
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:9] + bytes([whole[9] ^ 1]) + whole[10:])
    assert main(arguments(tmp_path / "run", cached, command="prepare")) == 0
    assert "5 cached already, 1 to encode" in capsys.readouterr().out and damaged.read_bytes() == whole

    monkeypatch.delattr(HashTextEncoder, "encode_one")
    monkeypatch.setattr("av.open", None)
    assert_same(fit(tmp_path / "run", cached), tmp_path / "plain")
    assert main(arguments(tmp_path / "other", cached | {"data.height": 24})) == 2
    assert "data.height was 16 and is 24" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "cache")
    policy = load_policy(tmp_path / "run")
    seen = dict.fromkeys(policy.robot.cameras, np.zeros((9, 9, 3), "u1")) | {"observation.state": np.zeros(3)}
    assert policy.predict(seen | {"task": builders.TASKS[1]})["actions"].shape == (4, 2)


def test_rollouts_in_the_wrong_environment_stop_the_run_at_its_start(tmp_path, capsys):
    assert main(arguments(tmp_path / "run", ROLLOUTS | {"data.root": builders.write_lerobot(tmp_path / "data")})) == 2
    assert "does not fit this policy" in capsys.readouterr().err and not column(tmp_path / "run", "train/loss")


@pytest.mark.gpu
def test_cuda_graphs_train_the_same_policy(tmp_path, capsys):
    gpu = MIXED | {"trainer.accelerator": "gpu", "trainer.precision": "bf16-mixed", "model.net.attention_head_dim": 64}
    fit(tmp_path / "plain", gpu)
    fit(tmp_path / "graphs", gpu | ROLLOUTS | {"model.cuda_graphs": True})
    assert "cuda_graphs is not used" not in capsys.readouterr().out
    torch.testing.assert_close(
        *(column(tmp_path / run, "train/loss") for run in ("plain", "graphs")), rtol=0.02, atol=0
    )
    actions = [
        load_policy(tmp_path / "graphs", dtype=dtype).predict(observation())["actions"] for dtype in (None, "float32")
    ]
    np.testing.assert_allclose(*actions, atol=0.1)


def test_a_resume_on_other_actions_is_refused_and_on_another_range_is_named(tmp_path, capsys):
    def write(name, scale):
        steps = np.arange(6.0)[:, None]
        episode = {"camera": np.zeros((6, 8, 8, 3), "u1"), "action": scale * steps, "action.other": -steps}
        write_episodes(tmp_path / name, [episode], fps=10)
        return {"data.root": tmp_path / name}

    fit(tmp_path / "run", (near := write("near", 1)) | {"trainer.max_steps": 1})
    assert main(arguments(tmp_path / "run", near | {"data.actions": ["action.other"]})) == 2
    assert "action_features was ['action'] and is ['action.other']" in capsys.readouterr().err
    fit(tmp_path / "run", write("far", 100))
    assert "actions lie far outside the policy's range" in capsys.readouterr().err


def test_validating_on_other_data_leaves_the_policy_as_it_is(tmp_path):
    near, far = (builders.write_lerobot(tmp_path / str(first), dtype="image", first=first) for first in (0, 50))
    options = {"data.root": near, "model.keep_statistics": False, "trainer.default_root_dir": tmp_path / "run"}
    trainer, model, data = build("policy_quickstart", SMALL | options)
    trainer.fit(model, datamodule=data)
    robot, sizes = model.robot, {"height": 16, "width": 16}
    trainer.validate(model, datamodule=EpisodeDataModule(far, chunk_size=4, **sizes), verbose=False)
    with pytest.raises(InputError, match="chunk_size was 4 and is 2"):
        trainer.validate(model, datamodule=EpisodeDataModule(far, chunk_size=2, **sizes))
    assert model.robot == robot


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions_give_about_the_same_loss(tmp_path, precision):
    for name in ("32-true", precision):
        fit(tmp_path / name, {"trainer.precision": name, "trainer.max_steps": 2})
    assert column(tmp_path / precision, "train/loss") == pytest.approx(
        column(tmp_path / "32-true", "train/loss"), rel=0.05
    )


def test_a_stop_during_rollouts_is_not_taken_for_their_failure(tmp_path, monkeypatch, capsys):
    def stop(self, trainer):
        if any(isinstance(callback, Rollouts) and callback.outset for callback in trainer.callbacks):
            raise RunError("The data is gone.")

    monkeypatch.setattr(Checkpointer, "stop_if_asked", stop)
    assert main(arguments(tmp_path, ROLLOUTS)) == 1 and "no rollouts" not in capsys.readouterr().err
