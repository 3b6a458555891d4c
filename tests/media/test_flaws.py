"""A whole picture is read whatever is wrong around it, and any other file gets its true reason."""

import itertools
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.storage.reading import UnreadableFile
from tests.media.clips import damage, numbered, photo, write_animation, write_image

HISTORY = "<li>an earlier version</li>\n" * 60_000
JPEGS = {
    "baseline": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 2}),
    "grey": ("L", {"optimize": True}),
    "cmyk": ("CMYK", {}),
    "thumbnail": ("RGB", {"comment": b"\xff\xd8 a small copy \xff\xd9"}),
}


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def read(data):
        (path := tmp_path / f"{next(numbers)}.bin").write_bytes(data)
        return read_frames(path, range(probe(path).frames))

    return read


def chunk(name, content):
    return len(content).to_bytes(4) + name + content + zlib.crc32(name + content).to_bytes(4)


def jpeg(folder, kind):
    mode, options = JPEGS[kind]
    Image.fromarray(photo()).convert(mode).save(path := folder / "a.jpg", **options)
    with Image.open(path) as image:
        return path.read_bytes(), np.asarray(image.convert("RGB"))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_needs_no_end_marker(tmp_path, read, kind):
    data, expected = jpeg(tmp_path, kind)
    for changed in (data[:-2], data[:-1], data[:-2] + bytes(500), data + b"a motion photo's clip"):
        assert np.array_equal(read(changed)[0], expected)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_part_of_its_picture_is_refused(tmp_path, read, kind):
    data, _ = jpeg(tmp_path, kind)
    for end in [*range(100, len(data) - 8, 37), *range(len(data) - 8, len(data) - 3)]:
        with pytest.raises(UnreadableFile, match="damaged"):
            read(data[:end])
    for ending in (bytes(500), *([] if kind == "progressive" else [b"\xff\xd9"])):
        with pytest.raises(UnreadableFile, match="cut short"):
            read(data[:-150] + ending)


def test_a_jpeg_that_really_ends_in_grey_is_read(tmp_path, read):
    assert (read(write_image(tmp_path / "a.jpg", np.full((48, 64, 3), 128, np.uint8)).read_bytes()) == 128).all()


@pytest.mark.parametrize("count", [1, 3])
def test_a_pngs_notes_never_stop_its_picture(tmp_path, read, count):
    data = write_animation(tmp_path / "a.png", numbered(count)).read_bytes()
    packed = zlib.compress(HISTORY.encode())
    for extra in [
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + packed),
        chunk(b"zTXt", b"workflow\0\0" + packed),
        chunk(b"iCCP", b"printer\0\0" + packed),
        chunk(b"zTXt", b"note\0\0" + zlib.compress(b"a" * (PngImagePlugin.MAX_TEXT_CHUNK - 1))) * 70,
        chunk(b"tEXt", b"note\0edited by hand")[:-4] + bytes(4),
    ]:
        for place in (33, len(data) - 12):  # before and after the pixels
            assert np.array_equal(read(data[:place] + extra + data[place:]), numbered(count))
    assert np.array_equal(read(data[:-12]), numbered(count))


@pytest.mark.parametrize("count", [1, 3])
def test_a_png_with_damaged_or_missing_pixels_is_refused(tmp_path, read, count):
    data = write_animation(tmp_path / "a.png", numbered(count)).read_bytes()
    for broken in (damage(data, [(-40, data[-40] ^ 1)], 1), data[:-400]):
        with pytest.raises(UnreadableFile, match="damaged"):
            read(broken)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "error message"),
        (b'{"error": "expired"}', "error message"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b"PK\x03\x04\x14\0", "zip archive"),
    ],
)
def test_what_a_download_left_in_a_files_place_is_named(read, content, reason):
    with pytest.raises(UnreadableFile, match=reason):
        read(content)
