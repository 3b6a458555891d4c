import h5py
import numpy as np
import pytest

from lightning_cosmos.data.episodes.combining import open_together
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.records import Columns
from tests.data.episodes.builders import write_aloha, write_libero, write_robocasa, write_rollout
from tests.data.episodes.checks import assert_aligned
from tests.data.episodes.numbered import camera_in, pictures_of

DEMOS = "KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5"


@pytest.mark.parametrize("jpeg", [False, True])
def test_libero_with_rollouts(tmp_path, jpeg):
    write_libero(tmp_path, [2] * 11, jpeg=jpeg)
    write_rollout(tmp_path, 11, success=True, jpeg=jpeg)
    dataset = open_dataset(write_rollout(tmp_path, 12, success=False, size=(64, 64)))
    assert (dataset.action_widths, dataset.state_widths) == ({"actions": 7}, {"proprio": 9})
    assert list(dataset.cameras.items()) == [("wrist_image", (32, 48)), ("primary_image", (32, 48))]
    assert_aligned(dataset)  # so demo_10 comes after demo_9
    assert {episode.task for episode in dataset.episodes} == {"turn on the stove"}
    assert [(it.success, it.is_rollout) for it in dataset.episodes[-3:]] == [(None, False), (True, True), (False, True)]
    assert (dataset.action_summary.steps, dataset.action_summary.max[0]) == (22, 1001.5)
    assert dataset.format == "HDF5 (LIBERO)" and all("stretched" in warning for warning in dataset.warnings)


def test_robocasa_keeps_seven_actions(tmp_path):
    dataset = open_dataset(write_rollout(write_robocasa(tmp_path), 3, success=1, layout="robocasa"))
    assert list(dataset.cameras) == ["wrist_image", "primary_image", "secondary_image"]
    assert dataset.action_widths == {"actions": 7} and not dataset.skipped
    assert dataset.episodes[0].task == "close the door"
    assert_aligned(dataset)


@pytest.mark.parametrize("videos", [False, True])
def test_aloha(tmp_path, videos):
    dataset = open_dataset(write_rollout(write_aloha(tmp_path, videos=videos), 3, success="False", layout="aloha"))
    assert list(dataset.cameras) == ["left_wrist_image", "right_wrist_image", "primary_image"]
    assert [episode.is_validation for episode in dataset.episodes] == [False, False, True, False]
    assert (dataset.episodes[0].task, dataset.episodes[3].success) == ("fold shirt", False)
    assert_aligned(dataset)


def test_rollouts_alone_give_the_statistics_and_features_can_be_chosen(tmp_path):
    dataset = open_dataset(write_rollout(tmp_path, 0, success=False), Columns(["primary_image"], []))
    assert (dataset.action_summary.steps, dataset.state_widths) == (6, {})
    assert camera_in(dataset.pictures(dataset.episodes[0], "primary_image", [0])[0]) == 1


def test_compressed_chunks_span_several_steps(tmp_path):
    with h5py.File(write_libero(tmp_path) / DEMOS, "a") as file:
        pictures = file.pop(key := "data/demo_2/obs/agentview_rgb")[()]
        file.create_dataset(key, data=pictures, chunks=(3, 16, 16, 1), compression="gzip")
    assert_aligned(open_dataset(tmp_path))


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("actions", np.full((5, 7), np.inf), "NaN or infinite"),
        ("actions", np.zeros((5, 8)), "actions of width 8"),
        ("actions", np.zeros((0, 7)), "holds no numbers"),
        ("robot_states", np.zeros((4, 9)), "has 4 steps, but the actions have 5"),
        ("robot_states", None, "no array robot_states"),
        ("obs/eye_in_hand_rgb", pictures_of(1, 6), "has 6 steps"),
        ("obs/agentview_rgb", pictures_of(1, 5).transpose(0, 3, 1, 2), "store it as uint8 RGB"),
        ("obs/agentview_rgb", None, "do without primary_image: --data.cameras '[wrist_image]'"),
        ("obs", None, "not the layout of LIBERO, RoboCasa or ALOHA"),
    ],
)
def test_a_bad_demonstration_is_skipped(tmp_path, key, value, reason):
    with h5py.File(write_libero(tmp_path) / DEMOS, "a") as file:
        del file["data/demo_1"][key]
        if value is not None:
            file["data/demo_1"][key] = value
    (skipped,) = open_dataset(tmp_path).skipped
    assert skipped.path == f"{DEMOS}/demo_1" and reason in skipped.reason


def test_bad_files_and_other_robots_are_skipped(tmp_path):
    (tmp_path / "cut.hdf5").write_bytes((write_libero(tmp_path) / DEMOS).read_bytes()[:5000])
    (tmp_path / "pointer.hdf5").write_text("version https://git-lfs.github.com/spec/v1\n")
    for number, options in enumerate([{"success": "maybe"}, {"success": 1, "layout": "robocasa"}, {"success": 1}]):
        write_rollout(tmp_path, number, **options)
    with h5py.File(tmp_path / "rollouts/episode_2.hdf5", "a") as file:
        del file.attrs["success"]
    dataset = open_dataset(tmp_path)
    reasons = ["damaged or unfinished", "git lfs pull", "'maybe'", "without an outcome", "a dataset of its own"]
    assert len(dataset.episodes) == 3
    assert all(reason in skipped.reason for reason, skipped in zip(reasons, dataset.skipped, strict=True))


def test_flips_are_pointed_out(tmp_path):
    write_rollout(write_libero(tmp_path, [3]), 0, success=True, jpeg=False)
    assert open_dataset(tmp_path).warnings == []
    with h5py.File(tmp_path / DEMOS, "a") as file:
        file["data"].attrs["macros_image_convention"] = "opengl"
        file["data/demo_0/obs/agentview_rgb"][:] = pictures_of(0, 3, 1)[:, ::-1]
    first, second = open_dataset(tmp_path).warnings
    assert "rollouts look flipped" in first and "upside down" in second


def test_a_moving_base_is_pointed_out(tmp_path):
    assert open_dataset(write_robocasa(tmp_path)).warnings == []
    with h5py.File(tmp_path / "CloseDoor/demo.hdf5", "a") as file:
        file["data/demo_1/actions"][3, 8] = 0.2
    (warning,) = open_dataset(tmp_path).warnings
    assert "in 1 of 3 episodes" in warning and "the base moves" in warning


def test_failed_demonstrations_are_counted_unless_given_as_rollouts(tmp_path):
    with h5py.File(write_libero(tmp_path) / DEMOS, "a") as file:
        for number, success in enumerate([False, True, False]):
            file[f"data/demo_{number}"].attrs["success"] = success
    shown, tried = open_together([str(tmp_path)], [str(tmp_path)], Columns())
    (warning,) = shown.warnings
    assert "in 2 of 3 episodes" in warning and "is imitated" in warning and tried.warnings == []


@pytest.mark.parametrize("videos", [False, True])
def test_aloha_without_a_camera(tmp_path, videos):
    def remove(*names):
        for path in tmp_path.rglob("*.hdf5"):
            with h5py.File(path, "a") as file:
                for name in names:
                    del file[f"observations/{'video_paths' if videos else 'images'}/{name}"]

    write_aloha(tmp_path, [2, 2], videos=videos)
    remove("cam_left_wrist")
    dataset = open_dataset(tmp_path)
    assert list(dataset.cameras) == ["right_wrist_image", "primary_image"] and not dataset.skipped
    assert any("cam_left_wrist) is missing" in warning for warning in dataset.warnings)
    dataset = open_dataset(tmp_path, Columns(["primary_image", "right_wrist_image"]))
    assert [camera_in(dataset.pictures(dataset.episodes[0], name, [0])[0]) for name in dataset.cameras] == [2, 1]
    dataset = open_dataset(tmp_path, Columns(["left_wrist_image"]), for_report=True)
    assert "no camera left_wrist_image" in dataset.skipped[0].reason
    remove("cam_right_wrist", "cam_high")
    assert "none of ALOHA's cameras" in open_dataset(tmp_path, for_report=True).skipped[0].reason
