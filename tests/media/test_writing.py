import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from lightning_cosmos.data.folders.shapes import COLOURS, DIRECTIONS, draw_clip
from lightning_cosmos.errors import InputError
from lightning_cosmos.media import writing
from lightning_cosmos.media.writing import encode_media
from tests.media.clips import decode_all, difference, numbered, numbers_of


def test_mp4_is_tagged_h264_that_keeps_the_picture(tmp_path):
    frames = numbered(9, 95, 127)
    frames[:, -20:] = (220, 40, 90)
    (path := tmp_path / "a.mp4").write_bytes(encode_media(frames, ".mp4", 30000 / 1001))
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.colorspace) == ("h264", "yuv420p", 1)
        assert (stream.height, stream.width, stream.average_rate) == (96, 128, Fraction(30000, 1001))
    decoded = decode_all(path)[:, :95, :127]
    assert difference(decoded, frames) < 3
    assert difference(decoded[:, -8:], frames[:, -8:]) < 2


def test_mp4_is_the_same_whatever_instructions_the_processor_has(monkeypatch):
    random = np.random.RandomState(0)
    clips = [draw_clip(colour, "disc", direction, 9, random) for colour in COLOURS for direction in DIRECTIONS]
    files = [encode_media(clip, ".mp4", 8) for clip in clips]
    monkeypatch.setitem(writing._X264, "x264-params", writing._X264["x264-params"] + ":asm=0")
    assert files == [encode_media(clip, ".mp4", 8) for clip in clips]


def test_gif_keeps_the_frames_and_the_speed():
    with Image.open(io.BytesIO(encode_media(numbered(16), ".gif", 16))) as gif:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    assert numbers_of(np.stack(frames)) == list(range(16))
    assert sum(frame.info["duration"] for frame in frames) == 1000


def test_png_is_a_lossless_strip():
    frames = numbered(3)
    assert np.array_equal(Image.open(io.BytesIO(encode_media(frames, ".PNG", 0))), np.hstack(frames))


@pytest.mark.parametrize(
    ("frames", "suffix", "fps", "message"),
    [
        (numbered(1), ".avi", 16, "use one of"),
        (numbered(1) / 255, ".mp4", 16, "uint8"),
        (numbered(1)[:0], ".gif", 16, "shape"),
        (numbered(1), ".mp4", 0, "fps"),
    ],
)
def test_mistakes(frames, suffix, fps, message):
    with pytest.raises(InputError, match=message):
        encode_media(frames, suffix, fps)
