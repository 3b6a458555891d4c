import hashlib
import shutil
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

from lightning_cosmos import storage
from lightning_cosmos.data.folders import index, records
from lightning_cosmos.data.folders.index import Entry, scan
from lightning_cosmos.errors import InputError
from lightning_cosmos.storage.reading import UnavailableFile
from tests.media.clips import numbered, photo, write_clip, write_image


def fill(root, files):
    """Each name gets its text, or a picture if that is None."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            write_image(root / name, format="PNG")
        else:
            (root / name).write_text(text, encoding="utf-8")
    return root


def captions(root):
    return {entry.path: entry.caption for entry in scan(root).usable}


@pytest.fixture
def root(tmp_path):
    write_clip(tmp_path / "data/videos/a.mp4", numbered(10), fps=20)
    return fill(tmp_path / "data", {"metas/a.txt": "a clip", "b.png": None, "b.txt": "a photo", "bad.mp4": "oops"})


@pytest.fixture
def opened(root, monkeypatch):
    """The names of the data files that the process opens."""
    names, watched = [], [f"{root}/"]

    def note(event, arguments):
        if event == "open" and watched and str(arguments[0]).startswith(watched[0]) and arguments[1] == "r":
            names.append(storage.name(arguments[0]))

    def open_remote(store, path, *args, open_=s3fs.S3FileSystem.open, **options):
        names.append(storage.name(path))
        return open_(store, path, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "open", open_remote)
    sys.addaudithook(note)  # it cannot be removed, only disarmed
    yield names
    watched.clear()


def test_entries(root):
    before = sorted(root.rglob("*"))
    found = scan(f"{root}/")
    digests = [hashlib.sha256((root / name).read_bytes()).hexdigest()[:16] for name in ("b.png", "videos/a.mp4")]
    assert found.root == str(root)
    assert found.usable == [
        Entry("b.png", "image", 1, 64, 48, 0.0, "a photo", None, digests[0], ""),
        Entry("videos/a.mp4", "video", 10, 64, 48, 20.0, "a clip", None, digests[1], ""),
    ]
    assert [skipped.path for skipped in found.skipped] == ["bad.mp4"]
    assert sorted(root.rglob("*")) == before


def test_names_and_layouts(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café [1].v2.PNG")
    files = {
        decomposed: None,
        "café [1].v2.TXT": "accents",
        "plain.jpg": None,
        "full.png": None,
        "full.png.txt": "full",
    }
    files |= {"set/images/day 1/a.png": None, "set/metas/day 1/a.txt": "nested", "set/metas/a.txt": "another's"}
    files |= {"._plain.jpg": "junk", ".DS_Store": "junk", "__MACOSX/a.png": None, ".cache/a.png": None, "a.md": ""}
    fill(tmp_path, files)
    assert captions(tmp_path) == {
        decomposed: "accents",
        "plain.jpg": "",
        "full.png": "full",
        "set/images/day 1/a.png": "nested",
    }
    assert scan(tmp_path).skipped == []


def test_links(root, tmp_path):
    (root / "linked").symlink_to(fill(tmp_path / "elsewhere", {"c.png": None}))
    (root / "videos/up").symlink_to(root)
    (root / "broken.mp4").symlink_to(tmp_path / "gone")
    assert list(captions(root)) == ["b.png", "linked/c.png", "videos/a.mp4"]
    assert "broken link" in dict(scan(root).skipped)["broken.mp4"]


def test_metadata_rows_find_their_files(tmp_path):
    rows = ["sub\\a.png,windows", "./B.PNG,case", "c.png,bare", f"{tmp_path}/d.png,absolute", "e.png,row", "typo.png,x"]
    rows += ["twice.png,one", "twice.png,two", f"long.png,{'x' * 20_001}"]
    names = ["sub/a.png", "b.png", "images/c.png", "d.png", "e.png", "twice.png", "long.png", "more/f.png"]
    fill(tmp_path, {**dict.fromkeys(names), "e.txt": "sidecar", "Metadata.csv": "\n".join(["file_name,text", *rows])})
    fill(tmp_path, {"more/metadata.jsonl": '{"file_name": "f.png", "caption": "nested"}'})
    assert captions(tmp_path) == {
        "sub/a.png": "windows",
        "b.png": "case",
        "images/c.png": "bare",
        "d.png": "absolute",
        "e.png": "sidecar",
        "more/f.png": "nested",
    }
    reasons = dict(scan(tmp_path).skipped)
    assert "line 7 of Metadata.csv" in reasons["typo.png"]
    assert "different caption" in reasons["twice.png"]
    assert "over the limit" in reasons["long.png"]


def test_embeddings_are_found_and_their_changes_noticed(root):
    fill(root, {"t5_xxl/a.pickle": "1", "embeddings/b.npy": "1", "embeddings/b.safetensors": "1"})
    image, clip = scan(root).usable
    assert (image.embedding, clip.embedding) == ("embeddings/b.safetensors", "t5_xxl/a.pickle")
    fill(root, {"t5_xxl/a.pickle": "22"})
    assert [entry.embedding_stamp in (image[-1], clip[-1]) for entry in scan(root).usable] == [True, False]


def test_short_clips_are_skipped_but_images_are_not(root):
    assert len(scan(root, num_frames=10).usable) == len(scan(root, num_frames=5, fps=10).usable) == 2
    found = scan(root, num_frames=6, fps=10)
    assert [entry.path for entry in found.usable] == ["b.png"]
    assert dict(found.skipped)["videos/a.mp4"] == (
        "too short: 5 frames at 10 fps (the file has 10 at 20 fps), and 6 are needed; lower --data.num_frames, raise "
        "--data.fps or use a longer clip"
    )


def test_a_folder_with_nothing_usable_says_why(tmp_path):
    found = scan(fill(tmp_path, {"a.HEIC": "x", "b.png": None, "b.txt": "x" * 20_001}))
    assert found.usable == []
    assert "not supported" in found.skipped[0].reason
    assert "its caption b.txt" in found.skipped[1].reason


def test_missing_and_empty_folders(root, bucket):
    for location, message in [
        (root / "gone", "does not exist"),
        (root / "metas", "no clips or images"),
        (root / "b.png", "is a file"),
        (f"{bucket}/gone", "does not exist"),
        ("", "empty string"),
    ]:
        with pytest.raises(InputError, match=message):
            scan(location)


def test_a_second_scan_reads_only_what_changed(root, opened):
    first = scan(root)
    opened.clear()
    assert scan(root) == first
    assert opened == []
    write_image(root / "b.png", photo(20, 30))
    fill(root, {"metas/a.txt": "reworded"})
    image, clip = scan(root).usable
    assert sorted(opened) == ["a.txt", "b.png"]
    assert (image.width, clip.caption) == (30, "reworded")
    assert image.digest != first.usable[0].digest


def test_a_damaged_or_unwritable_cache_is_no_error(root, monkeypatch):
    first = scan(root)
    caches = list(storage.cache_dir("index", root).iterdir())
    assert caches
    for spoil in (lambda data: data.replace(b"a photo", b"a ph0to"), lambda data: data[:-9], lambda data: b"\xff[]"):
        for cache in caches:
            cache.write_bytes(spoil(cache.read_bytes()))
        assert scan(root) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "b.txt"))
    assert scan(root) == first


def test_a_file_that_could_not_be_opened_is_tried_again(root, monkeypatch):
    def denied(*arguments):
        raise UnavailableFile("permission denied")

    fill(root, {"plain.png": None})
    with monkeypatch.context() as patch:
        patch.setattr(index, "read_caption", denied)
        assert len(scan(root).usable) == 1
    assert len(scan(root).usable) == 3


def test_an_edited_metadata_file_is_noticed(tmp_path):
    fill(tmp_path, {"a.png": None})
    for caption in ("first", "second"):
        fill(tmp_path, {"metadata.csv": f"file_name,text\na.png,{caption}"})
        assert captions(tmp_path) == {"a.png": caption}


def test_simultaneous_scans_agree(root):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scan, [root] * 4)) == [scan(root)] * 4


def test_an_interrupted_scan_keeps_its_work(root, opened, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(index, "read_caption", interrupt)
        scan(root)
    opened.clear()
    scan(root)
    assert sorted(opened) == ["a.txt", "b.txt"]


def test_copies_and_s3_give_the_same_index(root, tmp_path, bucket, opened):
    fill(root, {"._b.png": "junk", "c [1].png": None, "metadata.csv": "file_name,text\nc [1].png,listed"})
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        storage.copy(path, f"{bucket}/set/{path.relative_to(root)}")
    local = scan(root)
    for copy in (shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy), f"{bucket}/set/"):
        found = scan(copy)
        assert (found.usable, found.skipped) == (local.usable, local.skipped)
    storage.write_bytes(f"{bucket}/set/b.txt", b"a PHOTO")
    opened.clear()
    assert scan(f"{bucket}/set").usable[0].caption == "a PHOTO"
    assert set(opened) == {"metadata.csv", "b.txt"}  # a table is read whenever anything has changed


def test_an_outage_is_retried_and_never_shrinks_the_dataset(root, bucket, monkeypatch):
    storage.copy(root / "b.png", f"{bucket}/b.png")
    read, failures = index._read_media, [UnavailableFile("timed out")] * 5

    def flaky(location):
        if failures:
            raise failures.pop()
        return read(location)

    monkeypatch.setattr(index, "_read_media", flaky)
    monkeypatch.setattr(records, "_REMOTE_PAUSES", (0, 0))
    with pytest.raises(InputError, match="b.png timed out"):
        scan(bucket)
    assert len(scan(bucket).usable) == 1


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_scan_that_is_ended_by_a_signal_keeps_its_work(root, opened, name, status):
    script = f"""
import os, signal, sys, time
from lightning_cosmos.data.folders import index, records
os.cpu_count = lambda: 1
if signal.{name} == signal.SIGKILL:
    records._SAVE_SECONDS = 0
def stop(*arguments):
    while records._SAVE_SECONDS == 0 and len(records.load_cache(sys.argv[1], "files")) < 3:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.{name})
    raise records.UnavailableFile("stopped")
index.read_caption = stop
index.scan(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, str(root)]).returncode == status
    opened.clear()
    scan(root)
    assert sorted(opened) == ["a.txt", "b.txt"]
