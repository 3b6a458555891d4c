"""Clips with actions, relative poses, and Bridge's layout."""

import json
import math
import types

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lightning_cosmos import InputError
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import EpisodeDataModule, write_episodes
from lightning_cosmos.data.episodes.formats import holds_episodes, open_dataset
from lightning_cosmos.data.episodes.poses import pose_after, relative_actions
from tests.data.episodes import builders
from tests.data.episodes.numbered import camera_in, code, number_in, pictures_of


def clips_of(root, **options):
    data = EpisodeDataModule(root, **{"chunk_size": 2, "height": 16, "width": 24, "val_fraction": 0, **options})
    data.adapt_to(types.SimpleNamespace(imitates=False))
    data.setup()
    return data


def every_sample(data):
    return [data.clips.load(step, 0) for step in data.samples_of(data.train_entries["all"], True)]


def random_poses(steps, seed=0, arms=1):
    return np.random.default_rng(seed).uniform(-3, 3, (steps, 7 * arms)).astype(np.float32)


def write_bridge(root, splits=("train", "train", "val", "test"), steps=7):
    for number, split in enumerate(splits):
        poses, video = random_poses(steps, number), f"videos/{split}/{number}/rgb.mp4"
        builders.write_video(root / video, pictures_of(number, steps), fps=4)
        annotation = {"state": poses.tolist(), "continuous_gripper_state": (poses[:, 6] / 3).tolist()}
        annotation |= {"videos": [{"video_path": video}], "texts": ["put the pot on the stove"]}
        (root / "annotation" / split).mkdir(parents=True, exist_ok=True)
        (root / f"annotation/{split}/{number}.json").write_text(json.dumps(annotation))
    return root


def test_a_step_sideways_and_a_turn_in_bridges_units():
    poses = np.array([[0, 0, 0, 0, 0, math.pi / 2, 1], [0.01, 0, 0.02, 0, 0, math.pi / 2 + 0.1, 0.5]])
    np.testing.assert_allclose(relative_actions(poses, "euler"), [[0, -0.2, 0.4, 0, 0, 2, 0.5]], atol=1e-6)


@pytest.mark.parametrize("rotation", ["euler", "rotation_6d"])
def test_relative_poses_are_scipys_for_each_arm_and_add_up_again(rotation):
    poses = random_poses(20, arms=2)
    poses[:2, 3:6] = [0, 0, 0], [0.3, math.pi / 2, 0]  # gimbal lock
    actions = relative_actions(poses, rotation)
    for arm, own in zip(np.split(poses, 2, axis=1), np.split(actions, 2, axis=1), strict=True):
        turned = Rotation.from_euler("xyz", arm[:, 3:6])
        move, turn = turned[:-1].inv().apply(np.diff(arm[:, :3], axis=0)), (turned[:-1].inv() * turned[1:]).as_matrix()
        if rotation == "euler":
            np.testing.assert_allclose(own[:, :3], 20 * move, atol=1e-4)
            np.testing.assert_allclose(Rotation.from_euler("xyz", own[:, 3:6] / 20).as_matrix(), turn, atol=1e-5)
        else:
            np.testing.assert_allclose(own[:, :9], np.hstack([move, turn[:, :, 0], turn[:, :, 1]]), atol=1e-5)
        assert np.array_equal(own[:, -1], arm[1:, 6])
    for before, action, after in zip(poses, actions, poses[1:], strict=False):
        ours, true = pose_after(before, action, rotation).reshape(2, 7), after.reshape(2, 7)
        np.testing.assert_allclose(ours[:, [0, 1, 2, 6]], true[:, [0, 1, 2, 6]], atol=1e-4)
        gap = Rotation.from_euler("xyz", ours[:, 3:6]).inv() * Rotation.from_euler("xyz", true[:, 3:6])
        assert gap.magnitude().max() < 1e-4


@pytest.mark.parametrize("write", [builders.write_lerobot, builders.write_libero])
def test_every_window_is_a_sample_with_its_cameras_and_all_actions_between_its_frames(tmp_path, write, caplog):
    data = clips_of(write(tmp_path, (6, 4, 7)), frame_stride=2)
    assert "1 of 3 episodes" in caplog.text and "shorter than a clip's 5 steps" in caplog.text
    assert data.clip_size == (3, 16, 48)
    starts = []
    for sample in every_sample(data):
        frames = sample["video"].permute(1, 2, 3, 0).numpy()
        starts.append(start := number_in(frames[0, :, :24]))
        for half in (frames[:, :, :24], frames[:, :, 24:]):
            assert [number_in(each) - start for each in half] == [0, 2, 4]
        assert [camera_in(frames[0, :, :24]), camera_in(frames[0, :, 24:])] == [0, 1]
        assert sample["actions"][:, 0].tolist() == [start + step + 0.5 for step in range(4)]
    assert sorted(starts) == [code(0, 0), code(0, 1), code(2, 0), code(2, 1), code(2, 2)]


def test_five_cameras_fill_two_rows_and_come_apart_again(tmp_path):
    from lightning_cosmos.data.episodes.clips import untiled

    views = {f"camera{n}": np.full((3, 4, 4, 3), 10 * (n + 1), np.uint8) for n in range(5)}
    write_episodes(tmp_path, [{**views, "action": np.zeros((3, 1))}], fps=10)
    data = clips_of(tmp_path, height=2, width=3)
    frame = every_sample(data)[0]["video"][:, 0].numpy()
    assert frame[0, ::2, ::3].tolist() == [[10, 20, 30], [40, 50, 0]]
    assert {name: each.tolist() for name, each in untiled(frame, data.robot).items()} == {
        name: each[0, :2, :3].tolist() for name, each in views.items()
    }


def test_validation_has_the_actions_of_another_held_out_episode_at_any_batch_size(tmp_path):
    root, seen = builders.write_lerobot(tmp_path, (6,) * 4, dtype="image"), []
    for batch_size in (1, 3):
        batches = list(clips_of(root, val_fraction=0.5, batch_size=batch_size).val_dataloader())
        seen.append(
            [np.concatenate([b[key][:, 0, 0] for b in batches]).tolist() for key in ("actions", "other_actions")]
        )
    own, other = np.array(seen[0]) // 100
    assert seen[0] == seen[1] and len(own) == 8 and set(own) == set(other) and (own != other).all()


def test_a_long_clip_moves_back_from_the_end_and_stops_at_the_start(tmp_path):
    data = clips_of(builders.write_lerobot(tmp_path, (10,), dtype="image"), frame_stride=2)
    for frames, expected in ((2, [4, 6, 8]), (3, [3, 5, 7, 9]), (32, [1, 3, 5, 7, 9])):
        clip = data.long_clip("episode_000000#4", frames)
        assert [number_in(each[:, :24]) for each in clip["video"][0].permute(1, 2, 3, 0).numpy()] == expected
        assert (clip["actions"][0, :, 0] - 0.5).tolist() == list(range(expected[0], expected[-1]))


def test_relative_poses_need_no_recorded_action_and_have_statistics_of_their_own(tmp_path):
    poses = random_poses(9)
    write_episodes(tmp_path, [{"camera": pictures_of(0, 9), "arm": poses[:, :6], "grip": poses[:, 6]}], fps=10)
    data = clips_of(tmp_path, state=["arm", "grip"], relative_poses="rotation_6d", frame_stride=2, chunk_size=4)
    expected = relative_actions(poses[::2], "rotation_6d")
    np.testing.assert_array_equal(every_sample(data)[0]["actions"], expected)
    np.testing.assert_allclose(data.robot.statistics["actions_max"], expected.max(0))
    np.testing.assert_allclose(data.robot.statistics["actions_q01"], np.quantile(expected, 0.01, axis=0), atol=1e-6)
    for options, message in [
        ({"state": ["arm"], "relative_poses": "euler"}, "the state has 6 numbers"),
        ({"state": ["arm", "grip"]}, "no feature named action"),
        ({"actions": ["arm"], "frame_stride": 5}, "spans 11 steps, and the longest episode .* has 9"),
        ({"actions": ["arm"], "past_frames": 1}, "starts from one frame"),
    ]:
        with pytest.raises(InputError, match=message):
            clips_of(tmp_path, **options)
    with pytest.raises(InputError, match="for the clips of an ActionModule"):
        EpisodeDataModule(tmp_path, chunk_size=2, actions=["arm"], frame_stride=2).setup()


def test_bridge_gives_relative_poses_and_never_trains_on_val_or_test(tmp_path, capsys):
    data = clips_of(write_bridge(tmp_path), frame_stride=3)
    assert set(data.held_out) == {"val/2", "test/3"} and data.robot.frame_rate == 4 / 3
    for sample in every_sample(data):
        number = number_in(sample["video"][:, 0].permute(1, 2, 0).numpy()) // 100
        poses = random_poses(7, number) / np.float32([1] * 6 + [3])
        np.testing.assert_allclose(sample["actions"], relative_actions(poses[::3], "euler"), atol=1e-5)
        assert number < 2 and sample["ai_caption"] == "put the pot on the stove"
    capsys.readouterr()
    assert main(["check", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format"], report["action_width"], len(report["episodes"])) == ("Bridge", 7, 4)


def test_a_bad_bridge_episode_is_skipped_with_its_reason(tmp_path):
    flaws = {
        "has no state": lambda a: a.pop("state"),
        "differ in length": lambda a: a["state"][2].pop(),
        "NaN or infinite at step 3": lambda a: a["state"][3].__setitem__(0, math.nan),
        "one number for the gripper": lambda a: a["continuous_gripper_state"].pop(),
        "names no video": lambda a: a["videos"].clear(),
        "missing from the dataset": lambda a: a["videos"][0].update(video_path="../elsewhere.mp4"),
        "7 frames for the episode's 6 steps": lambda a: [a[key].pop() for key in ("state", "continuous_gripper_state")],
    }
    write_bridge(tmp_path, ["train"] * (len(flaws) + 1))
    for number, spoil in enumerate(flaws.values()):
        annotation = json.loads((file := tmp_path / f"annotation/train/{number}.json").read_text())
        spoil(annotation)
        file.write_text(json.dumps(annotation), "utf-16")
    dataset = open_dataset(str(tmp_path))
    assert len(dataset.episodes) == 1
    assert all(flaw in reason for flaw, (_, reason) in zip(flaws, dataset.skipped, strict=True)), dataset.skipped


def test_captions_in_a_folder_called_annotation_are_not_taken_for_bridge(tmp_path):
    (tmp_path / "annotation/train").mkdir(parents=True)
    (tmp_path / "annotation/train/0.json").write_text('{"caption": "a cat"}')
    assert not holds_episodes(str(tmp_path))
