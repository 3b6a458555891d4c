"""Clips come out as a player shows them, and their digest tells a cache whether that is how they always did."""

import hashlib
from fractions import Fraction

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext
from av.stream import Disposition
from PIL import Image, ImageOps

from lightning_cosmos.media import timeline
from lightning_cosmos.media.frames import MediaInfo, content_digest, probe, read_frames, source_indices
from lightning_cosmos.storage.reading import Source
from tests.media.clips import (
    X265_OPEN,
    add_clean_aperture,
    decode_all,
    difference,
    join,
    numbered,
    numbers_of,
    photo,
    remux,
    write_animation,
    write_clip,
)

CODECS = {
    "h264.ts": {},
    "hevc.ts": {"codec": "libx265", "options": X265_OPEN},
    "mpeg2.ts": {"codec": "mpeg2video"},
    "vp8.webm": {"codec": "libvpx"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"cpu-used": "8"}},
    "av1.mkv": {"codec": "libsvtav1", "options": {"preset": "12"}},
    "mjpeg.mkv": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
}


def keeps_its_cache_entries(path):
    with Source(path) as source:
        return content_digest(source) == hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def whole(path, size=None):
    return read_frames(path, range(probe(path).frames), size)


def wide_pixels(stream):
    stream.codec_context.sample_aspect_ratio = Fraction(2)


@pytest.mark.parametrize("name", CODECS)
def test_a_portrait_stretch_in_a_landscape_clip_keeps_its_shape(tmp_path, name):
    landscape = write_clip(tmp_path / f"a-{name}", numbered(5, 64, 128), **CODECS[name])
    portrait = write_clip(tmp_path / f"b-{name}", numbered(5, 128, 64), **CODECS[name])
    path = join(tmp_path / name, landscape, portrait, landscape)
    frames = whole(path, (32, 64))
    stored = [*decode_all(landscape), *decode_all(portrait), *decode_all(landscape)]
    for index, (frame, expected) in enumerate(zip(frames, stored, strict=True)):
        assert difference(frame, np.asarray(ImageOps.fit(Image.fromarray(expected), (64, 32)))) < 3
        assert np.array_equal(read_frames(path, [index], (32, 64))[0], frame)
    assert not keeps_its_cache_entries(path)
    larger = write_clip(tmp_path / f"c-{name}", numbered(5, 96, 192), **CODECS[name])
    assert keeps_its_cache_entries(join(tmp_path / f"same-shape-{name}", landscape, larger, landscape))


def test_pixels_that_become_wide_midway(tmp_path):
    parts = write_clip(tmp_path / "a.ts", numbered(9)), write_clip(tmp_path / "b.ts", numbered(9), prepare=wide_pixels)
    path = join(tmp_path / "both.ts", *parts)
    assert np.array_equal(whole(path, (48, 64)), np.concatenate([whole(part, (48, 64)) for part in parts]))
    assert not keeps_its_cache_entries(path) and all(map(keeps_its_cache_entries, parts))


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
@pytest.mark.parametrize(
    ("aperture", "kept"),
    [
        ((40, 32), np.s_[:, 8:40, 12:52]),
        ((40, 32, -9, 5), np.s_[:, 13:45, 3:43]),
        ((41, 31, "1/2", "-1/2"), np.s_[:, 8:39, 12:53]),
        ((64, 48), None),
        ((100, 32), None),
    ],
)
def test_a_containers_crop(tmp_path, suffix, aperture, kept):
    path = write_clip(tmp_path / "a.mp4", numbered(3))
    expected = decode_all(path)[kept or ...]
    add_clean_aperture(path, *aperture)
    if suffix != ".mp4":
        path = remux(path, tmp_path / f"b{suffix}")
    assert np.array_equal(whole(path), expected)
    assert keeps_its_cache_entries(path) == (kept is None)


def test_the_crop_comes_before_stretching_and_turning_and_is_saved(tmp_path, monkeypatch):
    def prepare(stream):
        wide_pixels(stream)
        stream.set_display_rotation(90)

    monkeypatch.setattr(timeline, "_SAVED_FROM_FRAMES", 1)
    path = write_clip(tmp_path / "a.mp4", [photo()], prepare=prepare)
    kept = Image.fromarray(decode_all(path)[0, 13:45, 3:43])
    probe(add_clean_aperture(path, 40, 32, -9, 5))
    timeline.recent_timelines.clear()
    monkeypatch.setattr("lightning_cosmos.media.containers.build_timeline", None)
    assert difference(whole(path)[0], np.rot90(kept.resize((80, 32)))) < 1
    assert not keeps_its_cache_entries(path)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize("left", [2, 16])
def test_a_codecs_crop_at_the_left(tmp_path, codec, left):
    source = write_clip(tmp_path / "a.mp4", numbered(3, 64, 128), **CODECS[f"{codec}.ts"])
    with av.open(str(source)) as reader, av.open(str(path := tmp_path / "b.mp4"), "w") as writer:
        stream = writer.add_stream_from_template(video := reader.streams.video[0])
        cropper = BitStreamFilterContext(f"{codec}_metadata=crop_left={left}", video, stream)
        for packet in (cropped for stored in reader.demux(video) for cropped in cropper.filter(stored)):
            packet.stream = stream
            writer.mux(packet)
    assert difference(whole(path), decode_all(source)[:, :, left:]) < 0.2
    assert not keeps_its_cache_entries(path)


@pytest.mark.parametrize(
    ("name", "default", "chosen"), [("a.mp4", 1, 1), ("a.mkv", 1, 1), ("a.mp4", 0, 0), ("a.mkv", 0, 0), ("a.ts", 0, 1)]
)
def test_the_default_track_is_read_or_else_the_largest(tmp_path, name, default, chosen):
    tracks = [numbered(2, 32, 32), numbered(9)]
    with av.open(str(path := tmp_path / name), "w") as container:
        streams = [container.add_stream("libx264", 25, height=t.shape[1], width=t.shape[2]) for t in tracks]
        streams[default].disposition = Disposition.default  # a transport stream cannot store this
        for stream, frames in zip(streams, tracks, strict=True):
            for pixels in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode(None))
    assert difference(whole(path), tracks[chosen]) < 8
    assert keeps_its_cache_entries(path) == (chosen == 0)


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif"])
def test_an_animated_picture_is_a_clip(tmp_path, name):
    path = write_animation(tmp_path / name, numbered(9), lossless=True, quality=95)
    assert probe(path) == MediaInfo("video", 9, 64, 48, 25.0)
    assert difference(whole(path), numbered(9)) <= (3 if name == "a.avif" else 0)
    assert numbers_of(read_frames(path, [3, 3, 8])) == [3, 3, 8]
    assert not keeps_its_cache_entries(path)

    uneven = write_animation(tmp_path / f"uneven-{name}", numbered(4), duration=[100, 300, 5, 200])
    assert source_indices(uneven, 0, 7, 10) == [0, 1, 1, 1, 2, 3, 3]

    still = write_animation(tmp_path / f"still-{name}", numbered(1))
    assert probe(still).kind == "image" and keeps_its_cache_entries(still)


@pytest.mark.parametrize("name", ["a.webp", "a.png"])  # Pillow crashes when it writes such an AVIF
def test_an_animation_is_turned_upright(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = write_animation(tmp_path / name, np.rot90(numbered(3), axes=(1, 2)), exif=exif.tobytes())
    assert difference(whole(turned), numbered(3)) < 6


def test_a_pngs_fallback_picture_is_no_frame(tmp_path):
    assert numbers_of(whole(write_animation(tmp_path / "a.png", numbered(4), default_image=True))) == [1, 2, 3]


def test_half_transparent_png_frames_pile_up(tmp_path):
    frames = [np.dstack([pixels, np.full((48, 64), 100, np.uint8)]) for pixels in numbered(4)[:, ::-1] // 2]
    frames = [frame + np.uint8(number) for number, frame in enumerate(frames)]  # or only the changes are stored
    canvas = Image.new("RGBA", (64, 48), "white")
    for frame, layer in zip(whole(write_animation(tmp_path / "a.png", frames, blend=1)), frames, strict=True):
        canvas.alpha_composite(Image.fromarray(layer))
        assert difference(frame, np.asarray(canvas)[..., :3]) < 1.5
