import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_cosmos import storage
from lightning_cosmos.data.episodes import parquet
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.records import Columns
from lightning_cosmos.errors import InputError
from tests.data.episodes.builders import TASKS, edit_info, edit_table, write_lerobot, write_video
from tests.data.episodes.checks import assert_aligned
from tests.data.episodes.lerobot_written import write as written
from tests.data.episodes.numbered import CAMERAS, actions_of, number_in, pictures_of

WRITTEN = Path(written.__file__).parent
TABLE = "data/chunk-000/episode_000001.parquet"  # of 5 steps
VIDEO = f"videos/chunk-000/{CAMERAS[0]}/episode_000001.mp4"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("template"))


@pytest.fixture
def root(template, tmp_path):
    return shutil.copytree(template, tmp_path / "robot")


def warned(dataset, text):
    return any(text in warning for warning in dataset.warnings)


@pytest.mark.parametrize("name", ["v2.1_video", "v2.1_image", "v3.0_video", "v3.0_image"])
def test_what_lerobot_wrote_is_aligned(name):
    dataset = open_dataset(WRITTEN / name)
    assert (dataset.format, dataset.fps, dataset.skipped, dataset.warnings) == (f"LeRobot {name[:4]}", 30, [], [])
    assert dataset.cameras == dict(zip(CAMERAS, written.SIZES, strict=True))
    assert [(it.frames, it.task) for it in dataset.episodes] == list(
        zip(written.LENGTHS, written.TASKS * 3, strict=True)
    )
    assert_aligned(dataset)
    lit = dataset.pictures(dataset.episodes[0], CAMERAS[0], [1])[0, 8, 8]
    np.testing.assert_allclose(lit, [255, 200, 40], atol=12 if "video" in name else 0)


def test_the_written_files_change_at_different_episodes():
    table = pq.read_table(WRITTEN / "v3.0_video" / EPISODES)
    files = {tuple(table[f"{key}/file_index"].to_pylist()) for key in ("data", *(f"videos/{it}" for it in CAMERAS))}
    assert len(files) == 3 and all(len(set(numbers)) > 1 for numbers in files)


def test_summaries_agree_with_lerobots_own():
    theirs = json.loads((WRITTEN / "v3.0_video/meta/stats.json").read_text())
    dataset = open_dataset(WRITTEN / "v3.0_video")
    for name, summary in (("action", dataset.action_summary), ("observation.state", dataset.state_summary)):
        assert [summary.steps] == theirs[name]["count"]
        for field in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(getattr(summary, field), theirs[name][field], rtol=1e-4)


@pytest.mark.parametrize("dtype", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", "v3.0"])
def test_episodes_not_numbered_from_zero_cross_a_chunk(tmp_path, version, dtype):
    dataset = open_dataset(write_lerobot(tmp_path, (3, 1, 4, 2, 3), version=version, dtype=dtype, first=998, fps=10))
    assert [episode.number for episode in dataset.episodes] == [998, 999, 1000, 1001, 1002]
    assert_aligned(dataset)


def test_the_traps_of_gr00t(root):
    def spoil(info):
        info.update(codebase_version="v2.0", fps=10.0, total_frames=99, splits={"train": "0:100", "val": "100:101"})
        info["data_path"] = info["data_path"].replace("episode_chunk", "episode_index")
        info["features"]["observation.images.ghost"] = {"dtype": "video", "shape": [8, 8, 3]}
        info["features"]["observation.images.range"] = {"dtype": "image", "shape": [8, 8, 1]}
        info["features"]["observation.images.side"] = {"dtype": "Video"}
        info["features"][CAMERAS[0]]["shape"] = [3, 32, 48]

    edit_info(root, spoil)
    (root / "meta/stats.json").write_text('{"action": {"min": [-9, -9]}}')
    listing = root / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().replace('"tasks": [', '"tasks": ["valid", '))
    late = {"timestamp": np.arange(1, 6) / 10, "frame_index": None, "action": list(np.float64(actions_of(1, 5)))}
    edit_table(root / TABLE, late)
    write_video(root / VIDEO, pictures_of(1, 6))  # one frame more than there are rows
    dataset = open_dataset(root)
    assert_aligned(dataset)
    assert [episode.task for episode in dataset.episodes] == [*TASKS, TASKS[0]]
    assert dataset.cameras == dict.fromkeys(CAMERAS, (32, 48)) and dataset.action_summary.min[0] == 0.5
    for text in (
        "ghost is left out",
        "range is left out",
        "dtype 'Video'",
        "data_path",
        "total_frames as 99",
        "splits",
    ):
        assert warned(dataset, text), text


def test_the_traps_of_droid(tmp_path):
    root = write_lerobot(tmp_path, (4, 3), version="v3.0")

    def spoil(info):
        for key in ("data_path", "video_path"):
            info[key] = info[key].replace("chunk_index", "episode_chunk").replace("file_index", "episode_file")
        features = info["features"]
        features["action.arm"], features["observation.state.arm"] = map(features.pop, ("action", "observation.state"))
        features["action.gripper"] = {"dtype": "float32", "shape": []}

    edit_info(root, spoil)
    table = pq.read_table(path := root / "data/chunk-000/file-000.parquet")
    renamed = {f"{name}.arm": table[name] for name in ("action", "observation.state")}
    edit_table(path, {**renamed, "action": None, "observation.state": None, "action.gripper": np.arange(7.0)})
    edit_table(root / EPISODES, {name: None for name in pq.read_schema(root / EPISODES).names if "/" in name})
    edit_table(root / "meta/tasks.parquet", {"task": [" |  | ", "wipe"]})
    with pytest.raises(InputError, match=r"action.arm \(2\), action.gripper \(1\).*'\[action.arm,action.gripper\]'"):
        open_dataset(root)
    dataset = open_dataset(root, Columns(actions=["action.arm"]))
    assert_aligned(dataset)
    assert [episode.task for episode in dataset.episodes] == ["", "wipe"]
    assert warned(dataset, "joins observation.state.arm") and warned(dataset, "the task is blank")
    dataset = open_dataset(root, Columns(CAMERAS[::-1], [], ["action.gripper", "action.arm"]))
    actions, state = dataset.steps(dataset.episodes[1])
    assert actions[0].tolist() == [4, 100.5, 1100.5] and state.shape == (3, 0)
    assert list(dataset.cameras) == list(CAMERAS[::-1])


def rows(*values):
    return pa.array([[1.0, 2.0]] * (5 - len(values)) + list(values))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda root: (root / TABLE).unlink(), "parquet is missing"),
        (lambda root: (root / VIDEO).unlink(), "mp4 is missing"),
        (lambda root: (root / TABLE).write_bytes(POINTER), "git lfs pull"),
        (lambda root: (root / VIDEO).write_bytes(POINTER), "git lfs pull"),
        (lambda root: (root / TABLE).write_bytes((root / TABLE).read_bytes()[:900]), "damaged or unfinished"),
        (lambda root: (root / VIDEO).write_bytes((root / VIDEO).read_bytes()[:900]), "cut short"),
        (lambda root: write_video(root / VIDEO, pictures_of(1, 4)), "4 frames for the episode's 5 steps"),
        (lambda root: write_video(root / VIDEO, pictures_of(1, 7), fps=30), "times do not match"),
        (lambda root: pq.write_table(pq.read_table(root / TABLE)[:4], root / TABLE), "4 rows, but its listed length"),
        (lambda root: edit_table(root / TABLE, {"action": rows([np.nan, 0])}), "NaN or infinite at step 4"),
        (lambda root: edit_table(root / TABLE, {"action": rows([1e300, 0])}), "NaN or infinite at step 4"),
        (lambda root: edit_table(root / TABLE, {"action": rows([1.0], [1.0, 2, 3])}), "differ in width"),
        (lambda root: edit_table(root / TABLE, {"action": rows(None)}), "empty cells"),
        (lambda root: edit_table(root / TABLE, {"action": rows([1.0, None])}), "empty cells"),
        (lambda root: edit_table(root / TABLE, {"action": list(actions_of(1, 5, 3))}), "action of width 3"),
        (lambda root: edit_table(root / TABLE, {"action": list("abcde")}), "holds no numbers"),
        (lambda root: edit_table(root / TABLE, {"action": None}), "no column action"),
        (lambda root: edit_table(root / TABLE, {"frame_index": [0, 2, 1, 3, 4]}), "out of order"),
        (lambda root: edit_table(root / TABLE, {"task_index": [[]] * 5}), "task_index holds no numbers"),
    ],
)
def test_a_bad_episode_is_skipped_with_its_reason(root, spoil, reason):
    spoil(root)
    dataset = open_dataset(root)
    assert [episode.number for episode in dataset.episodes] == [0, 2] and dataset.action_summary.steps == 13
    assert [path for path, _ in dataset.skipped] == ["episode_000001"] and reason in dataset.skipped[0].reason


def test_a_shared_video_that_ends_early_costs_only_the_episodes_it_lacks(tmp_path):
    root = write_lerobot(tmp_path, version="v3.0")
    pictures = [*pictures_of(0, 6), *pictures_of(1, 5), *pictures_of(2, 6)]
    write_video(root / f"videos/{CAMERAS[0]}/chunk-000/file-000.mp4", pictures)
    dataset = open_dataset(root)
    assert [path for path, _ in dataset.skipped] == ["episode_000002"]
    assert_aligned(dataset)


@pytest.mark.parametrize(
    ("timestamps", "fps", "frames"),
    [(np.arange(5) / 10, 20, [0, 2, 4, 6, 8]), (np.arange(3, 8) / 10, 10, [3, 4, 5, 6, 7])],
)
def test_a_longer_video_is_matched_by_time(root, timestamps, fps, frames):
    edit_table(root / TABLE, {"timestamp": timestamps})
    write_video(root / VIDEO, pictures_of(0, 10), fps)
    dataset = open_dataset(root, Columns(cameras=CAMERAS[:1]))
    assert list(map(number_in, dataset.pictures(dataset.episodes[1], CAMERAS[0], range(5)))) == frames
    assert warned(dataset, "matched by their times")


def test_large_row_groups_are_unpacked_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(parquet, "_UNPACKED_FROM_ROWS", 1)
    monkeypatch.setattr(parquet, "_UNPACKED_FROM_BYTES", 1)
    root = write_lerobot(tmp_path / "robot", version="v3.0", dtype="image")
    pq.write_table(pq.read_table(path := root / "data/chunk-000/file-000.parquet"), path, row_group_size=4)
    dataset = open_dataset(root)
    with monkeypatch.context() as patch:
        patch.delattr(pq.ParquetFile, "iter_batches")
        assert_aligned(dataset)
    for file in storage.cache_dir("columns").iterdir():
        file.write_bytes(b"damaged")
    assert_aligned(dataset)
    assert_aligned(open_dataset(write_lerobot(root, version="v3.0", dtype="image", first=7)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "meta/info.json"))  # a cache that cannot be written
    assert_aligned(open_dataset(root))


def test_matrices_and_integers_become_vectors(root):
    edit_info(root, lambda info: info["features"].update(pose={"dtype": "int16", "shape": [2, 2]}))
    edit_table(
        root / TABLE, {"pose": pa.array([[[i, 1], [2, 3]] for i in range(5)], pa.list_(pa.list_(pa.int16(), 2)))}
    )
    dataset = open_dataset(root, Columns(state=["pose"]))
    assert dataset.steps(dataset.episodes[0]).state.tolist() == [[i, 1, 2, 3] for i in range(5)]


def test_outcomes_come_from_next_success_alone(root):
    edit_table(root / TABLE, {"next.success": [False] * 4 + [True]})
    edit_table(root / TABLE.replace("1.p", "0.p"), {"next.success": [False] * 6})
    edit_table(root / TABLE.replace("1.p", "2.p"), {"next.done": [True] * 7})
    episodes = open_dataset(root).episodes
    assert [(it.success, it.is_rollout) for it in episodes] == [(False, False), (True, False), (None, False)]


@pytest.mark.parametrize("template_", ["../other/" + TABLE, "{episode_index.__class__}", "{episode_index:0999999999d}"])
def test_a_path_template_reaches_nothing_outside(root, template_):
    (root.parent / "other").mkdir()
    shutil.move(root / "data", root.parent / "other")
    edit_info(root, lambda info: info.update(data_path=template_))
    dataset = open_dataset(root, for_report=True)
    assert not dataset.episodes and dataset.skipped[1].reason.startswith(f"{template_} is missing")
    with pytest.raises(InputError, match="has no usable episode"):
        open_dataset(root)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_metadata_saved_on_windows(root, encoding):
    for path in (root / "meta").iterdir():
        path.write_text(path.read_text().replace("push", "pöusse") + "\n", encoding, newline="\r\n")
    assert open_dataset(root).episodes[0].task == "pöusse the block"


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("info.json", lambda text: text[:50], "info.json is not as LeRobot writes it"),
        ("info.json", lambda text: POINTER.decode(), "info.json: a Git LFS pointer"),
        ("info.json", lambda text: text.replace("v2.1", "v1.6"), "format v1.6; convert it"),
        ("info.json", lambda text: text.replace('"fps"', '"rate"'), "lacks the field 'fps'"),
        ("info.json", lambda text: text.replace('"fps": 10', '"fps": 0'), "fps must be above 0"),
        ("episodes.jsonl", lambda text: text + text, "episode 0 is listed twice"),
        ("episodes.jsonl", lambda text: text + "{", "line 4 is not JSON"),
        ("tasks.jsonl", lambda text: text.replace("1", "0"), "task 0 is listed twice"),
    ],
)
def test_bad_metadata_is_named(root, path, change, message):
    (root / "meta" / path).write_text(change((root / "meta" / path).read_text()))
    with pytest.raises(InputError, match=message):
        open_dataset(root)


def test_a_wrong_choice_or_no_camera_is_refused(root):
    with pytest.raises(InputError, match=f"--data.cameras: .* no usable top. It has: {CAMERAS[0]}"):
        open_dataset(root, Columns(cameras=["top"]))
    with pytest.raises(InputError, match="--data.state takes a list"):
        open_dataset(root, Columns(state="action"))
    shutil.rmtree(root / "videos")
    with pytest.raises(InputError, match="no RGB camera with files"):
        open_dataset(root)


@pytest.mark.parametrize(
    ("kept", "columns", "frames", "note"),
    [
        (range(1, 9), {}, range(1, 9), "matched by frame_index"),
        (range(4, 9), {"timestamp": np.arange(5) / 10}, range(4, 9), "matched by frame_index"),
        (range(4, 9), {"timestamp": None}, range(4, 9), "matched by frame_index"),
        (range(1, 9, 2), {"timestamp": np.arange(4) / 10}, range(1, 9, 2), "matched by frame_index"),
        (range(4, 9), {"frame_index": np.arange(5)}, range(4, 9), "matched by their times"),
        (range(1, 9), {"frame_index": None}, range(8), "nothing tells"),
        (range(4, 9), {"frame_index": np.arange(5), "timestamp": None}, range(5), "nothing tells"),
        (range(8), {"frame_index": np.arange(50, 58)}, range(8), "nothing tells"),
    ],
)
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_trimmed_rows_keep_their_frames(tmp_path, version, kept, columns, frames, note):
    (path,) = write_lerobot(tmp_path, [9], version=version, cameras=CAMERAS[:1]).glob("data/*/*")
    pq.write_table(pq.read_table(path).take(list(kept)), path)
    edit_table(path, columns)
    if version == "v3.0":
        edit_table(tmp_path / EPISODES, {"length": [len(kept)]})
    else:
        (tmp_path / "meta/episodes.jsonl").write_text('{"episode_index": 0}')
    dataset = open_dataset(tmp_path)
    assert list(map(number_in, dataset.pictures(dataset.episodes[0], CAMERAS[0], range(len(kept))))) == list(frames)
    assert warned(dataset, note) and warned(dataset, "matched") == ("matched" in note)


def test_rows_thinned_to_a_lower_fps_count_the_videos_frames(root):
    edit_table(root / TABLE, {"frame_index": np.arange(0, 10, 2)})
    write_video(root / VIDEO, pictures_of(0, 20), 20)
    dataset = open_dataset(root)
    assert list(map(number_in, dataset.pictures(dataset.episodes[1], CAMERAS[0], range(5)))) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("starts", "ends", "usable"),
    [
        ([0, 0, 0], [0.6, 0.5, 0.7], []),
        ([0, 0.6, 1], [0.6, 1.1, 1.7], [0]),
        ([0, 0.6, 1.1], [0.7, 1.2, 1.8], [0, 1, 2]),
    ],
)
def test_episodes_that_claim_the_same_frames_are_skipped(tmp_path, starts, ends, usable):
    times = {f"videos/{CAMERAS[1]}/from_timestamp": starts, f"videos/{CAMERAS[1]}/to_timestamp": ends}
    edit_table(write_lerobot(tmp_path, version="v3.0") / EPISODES, times)
    dataset = open_dataset(tmp_path, for_report=True)
    assert [episode.number for episode in dataset.episodes] == usable
    assert all("overlaps" in reason and "from_timestamp" in reason for _, reason in dataset.skipped)
    assert not open_dataset(tmp_path, Columns(cameras=CAMERAS[:1])).skipped


def test_rows_of_another_episode_or_task(tmp_path):
    root = write_lerobot(tmp_path, (5, 5))
    edit_table(root / TABLE, {"episode_index": [0] * 5, "task_index": [0] * 5})  # as a careless merge leaves them
    dataset = open_dataset(root)
    assert not dataset.skipped and dataset.episodes[1].task == TASKS[0]
    assert warned(dataset, "(episode_000001), the rows have another episode_index")
    assert warned(dataset, "(episode_000001), the task that task_index gives")
    shutil.copy(root / TABLE.replace("1.p", "0.p"), root / TABLE)
    ((name, reason),) = open_dataset(root).skipped
    assert name == "episode_000001" and "holds the rows of episode 0" in reason


def test_a_gap_among_episodes_without_timestamps_is_refused(tmp_path):
    table = pq.read_table(file := write_lerobot(tmp_path, version="v3.0") / EPISODES).take([0, 2])
    pq.write_table(table.drop_columns([name for name in table.column_names if "timestamp" in name]), file)
    with pytest.raises(InputError, match="episodes before number 2 are missing"):
        open_dataset(tmp_path)
