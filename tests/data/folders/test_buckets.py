import itertools
import json
import math
import unicodedata
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos.cli.check import main as check
from lightning_cosmos.data import FolderDataModule
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.errors import InputError, RunError
from tests.media.clips import numbered, numbers_of, write_clip, write_image

SHAPES = {"wide": (64, 48), "square": (48, 48), "tall": (48, 64)}
SIZES = [f"{width}x{height}" for width, height in SHAPES.values()]


def landing(width, height, frames=93, /, **options):
    entry = Entry("a", "image" if frames == 1 else "video", frames, width, height, 32.0, "", None, "", "")
    data = FolderDataModule(**{"num_frames": 93, "width": 768, "height": 432, **options})
    return data.settings.buckets.place(entry)


@pytest.mark.parametrize(
    ("file", "options", "expected"),
    [
        ((1920, 1080), {"buckets": "auto"}, (768, 432, 93)),
        ((1080, 1920), {"buckets": "auto"}, (432, 768, 93)),
        ((1000, 1000), {"buckets": "auto"}, (576, 576, 93)),
        ((1920, 1080), {"buckets": "auto", "width": 1280, "height": 704}, (1280, 704, 93)),
        ((1080, 1920), {"buckets": 720}, (704, 1280, 93)),
        ((640, 480), {"buckets": "720p"}, (960, 720, 93)),
        ((4000, 3000), {"buckets": 1024}, (1280, 1024, 93)),
        ((4000, 3000, 1), {"buckets": 1024}, (1168, 880, 1)),
        ((1920, 1080), {"buckets": [256, 480, 720]}, (1280, 704, 93)),
        ((960, 540), {"buckets": [256, 480, 720]}, (768, 432, 93)),
        ((160, 90), {"buckets": [256, 480, 720]}, (320, 192, 93)),
        ((3840, 1600), {"buckets": [720, "1104x464"]}, (1104, 464, 93)),
        ((1920, 1080), {"buckets": "832 × 480, 480X832"}, (832, 480, 93)),
        ((1500, 1000), {"buckets": ["768x512", "784x496", "752x544"]}, (768, 512, 93)),
        ((1080, 1920, 48), {"bucket_frames": "auto"}, (768, 432, 45)),
        ((1920, 1080, 98), {"bucket_frames": "auto", "fps": 16}, (768, 432, 49)),
        ((1920, 1080, 500), {"bucket_frames": "auto"}, (768, 432, 93)),
        ((1920, 1080, 4), {"bucket_frames": "auto"}, None),
        ((1920, 1080, 60), {"bucket_frames": [93, 17, 61]}, (768, 432, 17)),
        ((1920, 1080, 60), {"buckets": ["1280x704x93", "768x432x33", "768x432x49"]}, (768, 432, 49)),
        ((1080, 1920, 60), {"buckets": ["768x432x33", "432x768x93"]}, None),  # rather than lose two thirds of it
    ],
)
def test_where_a_file_lands(file, options, expected):
    assert landing(*file, **options) == expected


@given(st.sampled_from([(768, 432), (1280, 704), (480, 832), (1024, 1024), (256, 256)]), st.floats(9 / 21, 21 / 9))
def test_derived_sizes_fit_the_model_and_its_memory_and_crop_under_15_percent(own, ratio):
    width, height, _ = landing(round(2000 * ratio), 2000, buckets="auto", width=own[0], height=own[1])
    assert width % 16 == height % 16 == 0 and 0.9 * math.prod(own) < width * height <= math.prod(own)
    assert min(ratio * height / width, width / height / ratio) > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": "721"}, "'721'. Use auto, .* 256, 480, 480p"),
        ({"buckets": "16:9"}, "'16:9'"),
        ({"buckets": ["832x0"]}, "'832x0'"),
        ({"buckets": []}, "0 entries"),
        ({"buckets": ["64x64"] * 257}, "1 to 256"),
        ({"bucket_frames": [17, 0]}, "bucket_frames has '0'"),
        ({"bucket_frames": "all"}, "Use auto"),
        ({"bucket_batch_sizes": "big"}, "Use auto, or a mapping"),
        ({"bucket_batch_sizes": {"portrait": 2}}, "'portrait'. Name image"),
        ({"bucket_batch_sizes": {"image": 0}}, "use 1 or more"),
        ({"bucket_batch_sizes": {33: 1, "x33": 2}}, "twice"),
        ({"folder_weights": "{a:3}"}, "a space after each colon"),
        ({"folder_weights": {1.10: 2}}, "in quotes"),
        ({"folder_weights": {"a": -1}}, "a at -1"),
        ({"folder_weights": {"a": math.nan}}, "a at nan"),
        ({"folder_weights": {"a": 1, "./a/": 2}}, "twice"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(InputError, match=message):
        FolderDataModule("clips", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A clip of each shape and of 4, 6 and 14 frames, in a subfolder for its shape; and three images."""
    root = tmp_path_factory.mktemp("mixed")
    for name, (width, height) in SHAPES.items():
        write_image(root / f"{name}.png", numbered(1, height, width)[0])
        for frames in (4, 6, 14):
            write_clip(root / name / f"{frames}.mp4", numbered(frames, height, width))
    return root


def ready(root, **options):
    defaults = {"num_frames": 9, "height": 48, "width": 64, "buckets": SIZES, "bucket_frames": [4, 6, 9]}
    data = FolderDataModule(root, **defaults | options)
    data.setup()
    return data


def batches(data, count):
    return list(itertools.islice(data.train_dataloader(), count))


def drawn(data, count):
    return Counter(path for batch in batches(data, count) for path in batch["sample_path"])


def test_each_file_keeps_its_shape_and_its_frames(folder):
    starts = set()
    for batch in batches(ready(folder, batch_size=2), 96):
        name, _, length = batch["sample_path"][0].partition(".")[0].partition("/")
        (width, height), frames = SHAPES[name], min(int(length or 1), 9)
        assert batch["sample_bucket"] == [f"{width}x{height}x{frames}"] * 2
        if not length:
            assert np.array_equal(batch["images"][0].permute(1, 2, 0), numbered(1, height, width)[0])
        for clip in batch.get("video", ()):
            numbers = numbers_of(clip.permute(1, 2, 3, 0).numpy())
            assert clip.shape == (3, frames, height, width) and numbers == list(range(numbers[0], numbers[0] + frames))
            starts.add((int(length), numbers[0]))
    assert starts == {(4, 0), (6, 0), *((14, start) for start in range(6))}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"video": 2, "48x48": 3, "x4": 4, "64x48x4": 6}, {"64x48x9": 2, "48x48x9": 3, "48x48x4": 4, "64x48x4": 6}),
        ({"image": 6, "48x48": 3}, {"48x48x1": 6, "48x48x6": 3, "48x64x9": 1}),
        ("auto", {"64x48x9": 1, "48x48x6": 2, "64x48x1": 3, "48x48x1": 4}),  # 3, 2 and 1 latent frames
    ],
)
def test_batch_sizes_differ_and_each_file_is_still_drawn_equally_often(folder, chosen, expected):
    data = ready(folder, bucket_batch_sizes=chosen)
    sizes = {name: data.bucket_batch_size(name) for name in data.train_entries}
    assert expected.items() <= sizes.items()
    steps = sum(12 // size for size in sizes.values())
    assert all(len(batch["sample_path"]) == sizes[batch["sample_bucket"][0]] for batch in batches(data, steps))
    assert list(drawn(data, steps).values()) == [12] * 12


def test_the_image_fraction_is_shared_among_the_image_buckets(folder):
    counts = drawn(ready(folder, image_fraction=0.5), 36)
    assert Counter((path[-3:], count) for path, count in counts.items()) == {("png", 6): 3, ("mp4", 2): 9}


@pytest.mark.parametrize("options", [{}, {"buckets": None, "bucket_frames": None, "num_frames": 4}])
def test_folders_are_drawn_by_their_weights(folder, options):
    data = ready(folder, folder_weights={"wide/": 2.5, ".\\tall": 0, ".": 0.5, "square": 1}, **options)
    expected = {f"wide/{n}.mp4": 5 for n in (4, 6, 14)} | {f"square/{n}.mp4": 2 for n in (4, 6, 14)}
    assert drawn(data, 24) == expected | {f"{name}.png": 1 for name in SHAPES}


def test_the_innermost_weight_counts_and_a_batch_mixes_folders(tmp_path):
    accented = unicodedata.normalize("NFD", "café")
    for path in ("a/1.png", "a/b/2.png", f"{accented}/3.png", "ab/4.png"):
        write_image(tmp_path / path)
    data = ready(tmp_path, batch_size=10, folder_weights={"a": 2, "a/b": 3, "café": 4})
    assert drawn(data, 1) == {"a/1.png": 2, "a/b/2.png": 3, f"{accented}/3.png": 4, "ab/4.png": 1}


def test_names_that_match_nothing_are_noticed(folder, capsys):
    with pytest.raises(InputError, match="has wied, which holds no usable file. Did you mean wide?"):
        ready(folder, folder_weights={"wied": 2})
    with pytest.raises(InputError, match="every file the weight 0"):
        ready(folder, folder_weights={".": 0})
    ready(folder, bucket_batch_sizes={"64x64": 2, "x4": 2})
    assert "no file is in 64x64 of data.bucket_batch_sizes" in capsys.readouterr().err


def test_buckets_do_not_change_the_held_out_files_and_each_is_scored_once(folder):
    data = ready(folder, val_fraction=0.4, bucket_batch_sizes={"image": 2})
    plain = ready(folder, val_fraction=0.4, buckets=None, bucket_frames=None, num_frames=4)
    scored = [path for batch in data.val_dataloader() for path in batch["sample_path"]]
    assert len(scored) == 4 and sorted(scored) == sorted(plain.held_out)
    assert len(trained := drawn(data, 40)) == 8 and not trained.keys() & set(scored)
    assert len(ready(folder, val_fraction=0, max_val_files=2).val_dataloader()) == 4  # not two of each bucket


def test_the_commonest_size_is_the_one_to_sample_at(tmp_path):
    for number, (width, height, frames) in enumerate([(48, 64, 4), (48, 64, 6), (64, 48, 9)]):
        write_clip(tmp_path / f"{number}/clip.mp4", numbered(frames, height, width))
    data = ready(tmp_path)
    assert data.clip_size == (6, 64, 48) == data.preview_batch(1)["video"].shape[2:]
    assert [batch["sample_bucket"] for batch in data.preview_batches(2)] == [["48x64x6"], ["64x48x9"]]
    assert ready(tmp_path, folder_weights={2: 3}).clip_size == (9, 48, 64)
    assert ready(tmp_path, folder_weights={1: 0, 2: 0}).clip_size == (4, 64, 48)


def test_a_length_of_one_trains_a_clip_as_images(folder):
    batch = next(b for b in batches(ready(folder, bucket_frames=[1, 9]), 12) if b["sample_path"] == ["tall/6.mp4"])
    assert batch["images"].shape == (1, 3, 64, 48) and "video" not in batch


def test_another_bucket_stands_in_for_one_whose_only_file_fails(tmp_path):
    for name, (width, height) in SHAPES.items():
        write_image(tmp_path / f"{name}.png", numbered(1, height, width)[0])
    data = ready(tmp_path, bucket_batch_sizes={"48x64": 3}, frame_cache_mb=0)
    (tmp_path / "tall.png").write_bytes(b"no longer a picture")
    (replaced,) = [batch for batch in batches(data, 7) if "replaced_samples" in batch]
    assert {path for path, _ in replaced["replaced_samples"]} == {"tall.png"} and len(replaced["images"]) == 1
    for name in SHAPES:
        (tmp_path / f"{name}.png").write_bytes(b"gone too")
    with pytest.raises(RunError, match="No sample could be read"):
        batches(data, 1)


CHECK = ["--config=quickstart", "--data.num_frames=9", "--data.batch_size=2", "--data.image_fraction=null"]


def test_check_shows_who_lands_where_and_what_is_cropped(folder, capsys):
    options = [str(folder), *CHECK, "--data.buckets=[64x32, 32x32x6]", "--data.folder_weights={wide: 2}"]
    assert check([*options, "--data.bucket_batch_sizes={6: 4}", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    files = {file["path"]: (file["bucket"], round(file["cropped"], 3), file["weight"]) for file in report["usable"]}
    assert files["tall/14.mp4"] == ("32x32x6", 0.25, 1) and files["square.png"] == ("32x32x1", 0, 1)
    assert files["wide/6.mp4"] == ("32x32x6", 0.25, 2)
    assert [file["path"] for file in report["skipped"]] == [f"{name}/4.mp4" for name in sorted(SHAPES)]
    assert report["skipped"][0]["reason"].startswith("too short: 4 frames, and 6 are needed")
    rows = [(row["name"], row["files"], row["batch_size"], row["share"]) for row in report["buckets"]]
    assert rows == [("32x32x1", 3, 2, 3 / 7), ("32x32x6", 6, 4, 4 / 7)]
    check([str(folder), *CHECK, "--data.buckets=128x64"])
    printed = capsys.readouterr()
    assert "-> 128x64x9      62% cropped" in printed.out and "tall.png is 48x64 and loses 62%" in printed.err
    assert "128x64x9 3 2 50.0% 48.6% 62.5% 3" in " ".join(printed.out.split())


def test_check_refuses_what_fit_would(folder):
    with pytest.raises(InputError, match=r"The bucket 33x32x9: This model cannot take width 33 \(nearest: 32"):
        check([str(folder), *CHECK, "--data.buckets=33x32"])
    with pytest.raises(InputError, match="--data.buckets needs the config"):
        check([str(folder), "--data.buckets=720"])
