"""Sampling, scoring and acting in a trained world model."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image

from lightning_cosmos import InputError
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.contracts import trained_on
from lightning_cosmos.data.episodes import world
from lightning_cosmos.data.episodes.frames import stretched
from lightning_cosmos.data.episodes.poses import relative_actions
from lightning_cosmos.evaluation.tables import as_text
from lightning_cosmos.robot import Robot
from lightning_cosmos.robots import WorldModelEnv, load_policy
from lightning_cosmos.runs import evaluate_runs, export_run, load_module, sample_record, sample_run
from lightning_cosmos.runs.action_files import read_actions
from tests.actions.runs import fit
from tests.commands import column
from tests.data.episodes.test_clips import random_poses, write_bridge
from tests.post_training import refusal
from tests.robots import runs as policies

ROBOT = Robot(cameras=["top"], state={}, action_width=3, chunk_size=2)
ROWS = np.float32([[0.5, -1, 1], [0.25, 0.125, -1], [1e-3, 0, 1]])


@pytest.fixture(scope="module")
def module(run):
    return load_module(run)


@pytest.fixture(scope="module")
def env(run):
    return WorldModelEnv(run)


def recorded(name):
    """An episode's pictures (T, H, W, 3) at the model's size, its actions and its states, from the world itself."""
    episode = world.play(int(name.removeprefix("episode_")))
    pictures = np.stack([stretched(each, 8, 8) for each in episode[world.CAMERA]])
    return pictures, np.stack(episode["action"]), np.stack(episode[world.STATE])


def imagined(module, picture, actions, **options):
    first = torch.tensor(picture).permute(2, 0, 1)[None]
    return module.imagine(first, actions[None], **options)[0].permute(1, 2, 3, 0).numpy()


def frames_in(png, width):
    return np.stack(np.split(picture := np.asarray(Image.open(png)), picture.shape[1] // width, axis=1))


def test_a_long_rollout_goes_on_from_its_last_picture_and_holds_its_last_action(module):
    pictures, actions, _ = recorded("episode_0")
    actions = actions[:5] * np.float32([[1], [-1], [0.5], [-0.5], [0.8]])
    whole = imagined(module, pictures[0], actions, seed=3)
    assert len(whole) == 6 and np.array_equal(whole[0], pictures[0])
    assert np.array_equal(whole[2:5], imagined(module, whole[2], actions[2:4], seed=4))
    assert np.array_equal(whole[4:], imagined(module, whole[4], actions[[4, 4]], seed=5)[:2])
    for first, rows in ((pictures[0][:4], actions), (pictures[0], actions[:, :2]), (pictures[0], actions * np.nan)):
        with pytest.raises(InputError, match="give|Give"):
            imagined(module, first, rows)


def test_a_held_out_episode_is_sampled_beside_its_truth(run, module, tmp_path):
    assert main(["sample", str(run), "--episode", "1", "--frames", "8", "--out", str(out := tmp_path / "a.png")]) == 0
    pictures, actions, _ = recorded(name := sample_record(out)["episode"])
    frames = frames_in(out, 16)
    assert name in (run / "held_out.txt").read_text() and np.array_equal(frames[:, :, :8], pictures[:8])
    assert np.array_equal(frames[:, :, 8:], imagined(module, pictures[0], actions[:7]))


def test_a_picture_and_a_file_of_actions_are_enough_for_an_export(run, module, tmp_path, capsys):
    picture = np.random.default_rng(0).integers(256, size=(20, 50, 3), dtype=np.uint8)
    Image.fromarray(picture).save(image := str(tmp_path / "start.png"))
    np.savetxt(actions := str(tmp_path / "actions.csv"), ROWS, delimiter=",", header="x,y,grip", comments="")
    export_run(run, export := tmp_path / "export")
    out = sample_run(export, tmp_path / "out.png", image=image, actions=actions, seed=2)
    assert np.array_equal(frames_in(out, 8), imagined(module, stretched(picture, 8, 8), ROWS, seed=2))
    for options, message in [
        ([export, "--image", image], "needs actions"),
        ([export, "--actions", actions], "does not say where its data is"),
        ([export, "--image", image, "--actions", actions, "--height", 16], "Leave out --height"),
        ([export, "--image", image, "--actions", actions, "--prompt", "go"], "trained without tasks"),
        ([run, "--episode", 2], "Use 0 to 1, or a name"),
    ]:
        assert message in refusal(capsys, "sample", *options, "--out", tmp_path / "no.mp4")
    assert "is no policy" in refusal(capsys, "rollout", export)
    assert not (tmp_path / "no.mp4").exists()


def test_the_error_at_each_length_is_that_of_the_whole_episodes(run, module):
    (result,) = results = evaluate_runs(run, samples=1, rollout_frames=60, features=None)
    rows = {row["frame"]: row for row in result["by_rollout_length"]}
    assert list(rows) == [1, 2, 4, 8, 16, 32, 39]
    (name,) = (name for name, scores in result["by_file"].items() if "psnr" in scores)
    pictures = recorded(name)[0].astype(float)
    for frame, row in rows.items():
        error = np.square(pictures[frame] - pictures[0]).mean()
        assert row["repeat_psnr"] == pytest.approx(min(10 * math.log10(255**2 / max(error, 1e-9)), 60), rel=1e-5)
        assert row["psnr"] < 25
    assert "with other actions" in as_text(results) and "at a rollout's frame" in as_text(results)

    (short,) = evaluate_runs(run, samples=3, rollout_frames=5, features=None)
    assert short["by_rollout_length"][-1]["psnr"] == pytest.approx(column(run, "eval/psnr_frame_5")[6], rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Gymnasium's advice on spaces
def test_the_environment_is_gymnasiums_and_shows_what_the_model_imagines(env, module):
    check_env(env, skip_render_check=True)
    observation, info = env.reset(seed=7)
    pictures, actions, states = recorded(info["episode"])
    expected = imagined(module, pictures[0], actions[:6], seed=env._seed)
    assert np.array_equal(observation[world.CAMERA], pictures[0]) and env.reset(seed=8)[1] != info
    for sizes in ([6], [1] * 6, [3, 3]):
        env.reset(seed=7)
        outcomes = [each for part in np.split(actions[:6], np.cumsum(sizes)[:-1]) for each in env.step_chunk(part)]
        assert np.array_equal([each[0][world.CAMERA] for each in outcomes[1::2]], expected[2::2])
    outcomes += env.step_chunk(actions[6:39])
    np.testing.assert_allclose([each[0][world.STATE] for each in outcomes], states[1:], atol=0.01)
    assert [each[3] for each in outcomes] == [False] * 38 + [True]


def test_an_export_is_scored_and_started_on_what_its_run_held_out(tmp_path):
    run, export = fit(tmp_path / "run", {"data.state": [], "trainer.max_steps": 1}), tmp_path / "export"
    export_run(run, export)
    root = shutil.copytree(run / "play-6", tmp_path / "moved")
    data = {"data.root": str(root), "data.max_val_samples": 5}
    own, exported = (evaluate_runs(each, overrides=data, samples=0)[0] for each in (run, export))
    assert exported["val_loss"] == pytest.approx(own["val_loss"], rel=1e-5)
    env = WorldModelEnv(export, data_root=root)
    assert {env.reset(seed=seed)[1]["episode"] for seed in range(6)} == {*trained_on(load_checkpoint(run))["held_out"]}
    with pytest.raises(InputError, match="--env_args"):
        WorldModelEnv(export)


def test_a_policy_acts_inside_it(run, tmp_path, capsys):
    policy = policies.fit(tmp_path / "policy", {"trainer.max_steps": 1, "validation.every_n": 0})
    capsys.readouterr()
    options = ["--world_model", str(run), "--max_steps", "5", "--video", str(tmp_path / "inside.gif"), "--json"]
    assert main(["rollout", str(policy), *options]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["episodes"], results["mean_steps"], results["mean_best_reward"]) == (4, 5, None)
    assert Image.open(results["video"]).n_frames > 1
    assert "is no world model" in refusal(capsys, "rollout", policy, "--world_model", policy)
    assert "world models cannot be compared" in refusal(capsys, "evaluate", policy, run)
    with pytest.raises(InputError, match="is no policy"):
        load_policy(run)


def test_relative_poses_move_the_state_exactly_and_a_short_chunk_ends_at_rest(tmp_path):
    settings = {"data.root": write_bridge(tmp_path / "bridge"), "data.frame_stride": 2, "validation.every_n": 0}
    env = WorldModelEnv(fit(tmp_path / "run", settings | {"trainer.max_steps": 1}))
    env.reset(options={"episode": "val/2"})
    poses = random_poses(7, 2)[::2]
    states = [each[0]["state"] for each in env.step_chunk(relative_actions(poses, "euler"))]
    np.testing.assert_allclose(np.array(states)[:, :3], poses[1:, :3], atol=1e-4)
    assert env.module._padded(torch.ones(1, 1, 7))[0, :, 0].tolist() == [1, 0]
    from_file = read_actions(tmp_path / "bridge/annotation/val/2.json", env.robot)
    np.testing.assert_allclose(from_file[:, :6], relative_actions(poses, "euler")[:, :6], atol=1e-5)


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "\ufeffPick up\r\n\r\nx;y;grip;\r\n0,5;-1;1;\r\n0,25;0,125;-1;\r\n;;;\r\n1E-3;0;1;\r\n"),
        ("a.CSV", '"x","y","grip"\n"0.5","\u22121",+1\n .25, 0.125 ,-1\n0.001,0,1.'),
        ("a.txt", "# x y grip\n0.5  -1 1\n0.25 0.125 -1\n1e-3 0 1\n"),
        ("a.csv", "#x,y,grip\n0.5,-1,1\n# 9,9,9\n0.25,0.125,-1\n1e-3,0,1\n#\n"),
        ("a.json", '{"actions": [[0.5, -1, 1], [0.25, 0.125, -1], [1e-3, 0, 1]]}'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_actions(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert np.array_equal(read_actions(tmp_path / name, ROBOT), ROWS)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "0,1,2\n0.5,0,1\n", "columns' numbers"),
        ("a.csv", "0,1,2\n1,0,1\n", "columns' numbers"),
        ("a.csv", "0,0.5,0,1\n", "line 1 has 4 numbers, and an action has 3"),
        ("a.csv", "0.5,0,1\n0.5,,1\n", "line 2 has ''"),
        ("a.csv", "0.5,0,1\nx,y,z\n", "line 2 has 'x'"),
        ("a.csv", "0.5,0,1\n#DIV/0!,0,1\n0.5,0,1\n", "line 2 has '#DIV/0!'"),
        ("a.csv", "x,y,z\n#N/A,#N/A,#N/A\n0.5,0,1\n", "line 2 has '#N/A'"),
        ("a.csv", "NA,NA,NA\n0.5,0,1\n", "line 1 has 'NA'"),
        ("a.csv", "1,234;0;1\n", "decimals or thousands"),
        ("a.csv", "0.5,nan,1\n", "NaN or infinite at step 0"),
        ("a.csv", "x,y,z\n", "1 or more rows"),
        ("a.json", "[[0, 1, 2], [0, 1]]", "differ in length"),
        ("a.json", '[[0, 1, "2"]]', "other than numbers"),
        ("a.npy", "0,1,2", "numpy.save"),
        ("a.xlsx", "", ".npy, .json or .csv"),
    ],
)
def test_a_doubtful_file_is_refused_by_name(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_actions(tmp_path / name, ROBOT)


def test_actions_in_other_units_get_a_warning(module, tmp_path, caplog):
    for scale in (1, 100):
        np.save(tmp_path / "a.npy", scale * ROWS)
        assert np.array_equal(read_actions(tmp_path / "a.npy", module.robot), scale * ROWS)
        assert ("column 1 has 50 in row 1" in caplog.text) == (scale == 100)
