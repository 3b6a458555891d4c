import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from lightning_cosmos import storage
from lightning_cosmos.data.episodes import formats
from lightning_cosmos.data.episodes.combining import open_together
from lightning_cosmos.data.episodes.formats import holds_episodes, open_dataset
from lightning_cosmos.data.episodes.records import Columns
from lightning_cosmos.data.episodes.summaries import Tally
from lightning_cosmos.errors import InputError
from lightning_cosmos.media.timeline import recent_timelines
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile
from tests.data.episodes.builders import edit_info, write_aloha, write_lerobot, write_libero, write_video
from tests.data.episodes.checks import assert_aligned
from tests.data.episodes.numbered import CAMERAS, pictures_of

WRITERS = {
    "v2": lambda root: write_lerobot(root, (2, 2)),
    "v3": lambda root: write_lerobot(root, (2, 2), version="v3.0"),
    "images": lambda root: write_lerobot(root, (2, 2), dtype="image"),
    "hdf5": lambda root: write_libero(root, (2, 2)),
}


def upload(root, bucket):
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        storage.copy(path, f"{bucket}/robot/{path.relative_to(root)}")
    return f"{bucket}/robot"


@pytest.mark.parametrize("kind", WRITERS)
def test_a_copy_on_s3_has_the_same_episodes(tmp_path, bucket, kind):
    url = upload(WRITERS[kind](tmp_path), bucket)
    assert holds_episodes(url) and holds_episodes(str(tmp_path))
    dataset = open_dataset(url)
    assert dataset.episodes == open_dataset(tmp_path).episodes
    assert_aligned(dataset)


@pytest.mark.parametrize(("kind", "suffix"), [("v2", "1.parquet"), ("v3", ".mp4"), ("v2", ".jsonl"), ("hdf5", ".hdf5")])
def test_an_outage_raises_and_is_not_remembered(tmp_path, bucket, monkeypatch, kind, suffix):
    import s3fs

    url, fetch = upload(WRITERS[kind](tmp_path), bucket), s3fs.S3File._fetch_range

    def flaky(file, start, end):
        if file.path.endswith(suffix):
            raise ConnectionError("no route")
        return fetch(file, start, end)

    with monkeypatch.context() as patch, pytest.raises(UnavailableFile, match="no route"):
        patch.setattr(s3fs.S3File, "_fetch_range", flaky)
        open_dataset(url)
    assert len(open_dataset(url).episodes) == 2


@pytest.mark.parametrize("kind", WRITERS)
def test_the_saved_index_serves_a_forked_worker(tmp_path, monkeypatch, kind):
    first = open_dataset(WRITERS[kind](tmp_path))
    assert not any(location.startswith(str(tmp_path)) for location, _ in recent_timelines)
    monkeypatch.delattr(formats, "build_index")
    second = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    np.testing.assert_equal(vars(second), vars(first))
    assert_aligned(second)
    worker = multiprocessing.get_context("fork").Process(target=assert_aligned, args=[second], daemon=True)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0


def test_changes_are_noticed(tmp_path):
    before = open_dataset(root := write_lerobot(tmp_path))
    write_video(root / f"videos/chunk-000/{CAMERAS[0]}/episode_000001.mp4", pictures_of(9, 5))
    with pytest.raises(UnreadableFile, match="episode_000001.mp4: it has changed"):
        before.pictures(before.episodes[1], CAMERAS[0], [0])
    after = open_dataset(root)
    assert [a.version == b.version for a, b in zip(before.episodes, after.episodes, strict=True)] == [True, False, True]
    (saved,) = storage.cache_dir("episodes", root).iterdir()
    saved.write_text("".join(saved.read_text().splitlines(keepends=True)[:-1]))
    assert open_dataset(root).episodes == after.episodes
    shutil.rmtree(root / "data")
    with pytest.raises(UnavailableFile, match="missing"):
        after.steps(after.episodes[0])


def test_pictures_never_come_from_the_next_episode(tmp_path):
    dataset = open_dataset(WRITERS["v3"](tmp_path))
    for frames in ([2], [-1], [1, 0], []):
        with pytest.raises(InputError, match="from 0 to 1"):
            dataset.pictures(dataset.episodes[0], CAMERAS[0], frames)


def test_what_holds_episodes(tmp_path):
    write_video(tmp_path / "clips/a.mp4", pictures_of(0, 2))
    (tmp_path / "clips/features.h5").touch()
    (tmp_path / "clips/meta").mkdir()
    (tmp_path / "clips/meta/info.json").write_text("{}")
    assert not holds_episodes(str(tmp_path / "clips")) and not holds_episodes(str(tmp_path / "absent"))
    assert holds_episodes(str(write_aloha(tmp_path / "aloha", [2], videos=True)))
    with pytest.raises(InputError, match="holds no robot episodes"):
        open_dataset(tmp_path / "clips/meta")
    WRITERS["images"](tmp_path / "several/one")
    with pytest.raises(InputError, match=r"holds some \(one\)"):
        open_dataset(tmp_path / "several")


def test_a_tally_agrees_with_numpy():
    values = np.float32(np.random.default_rng(0).normal([0, 1e5, 3], [1, 0.1, 0], (60_000, 3)))
    values[:, 0].sort()  # a sample of the first steps would give a wrong median
    tally, exact = Tally(3), np.float64(values)
    for part in np.array_split(values, 77):
        tally.add(part)
    summary = tally.summary()
    for field in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(getattr(summary, field), getattr(exact, field)(0), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(summary.median, np.median(exact, 0), atol=0.03)


@pytest.mark.parametrize(("feature", "names"), [("action", ["x", "y"]), ("observation.state", ["x", "y", "z"])])
def test_the_names_of_dimensions_must_agree(tmp_path, feature, names):
    roots = [str(WRITERS["images"](tmp_path / name)) for name in "abc"]  # the first names none

    def warnings(last):
        for root, given in zip(roots[1:], (names, last), strict=True):
            edit_info(root, lambda info, given=given: info["features"][feature].update(names=given))
        return [warning for dataset in open_together(roots, [], Columns()) for warning in dataset.warnings]

    assert warnings({"motors": names}) == warnings(None) == warnings(["motors"]) == []
    (warning,) = warnings(["w", *names[1:]])
    assert f"dimension 0 of {feature} is w" in warning
    for reordered in (names[::-1], {"motors": names[::-1]}, {name: 2 - i for i, name in enumerate(names)}):
        with pytest.raises(InputError, match="the same names in another order"):
            warnings(reordered)
