import io
import itertools
import multiprocessing
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError
from lightning_cosmos.media import frames as media
from lightning_cosmos.media import timeline
from lightning_cosmos.media.frames import MediaInfo, probe, read_frames, resampled_length, source_indices
from lightning_cosmos.storage.reading import Source, UnavailableFile, UnreadableFile
from tests.footage import footage
from tests.media.clips import (
    X264_OPEN,
    X265_OPEN,
    damage,
    decode_all,
    difference,
    numbered,
    numbers_of,
    photo,
    remux,
    write_clip,
    write_image,
)

COUNT = 50
UNEVEN_TICKS = np.cumsum([1, 1, 5, 2, 9] * 10)
MPEG = {"g": "12", "bf": "2", "b": "400k"}
LOSSLESS = {"codec": "png", "pix_fmt": "rgb24"}
ENCODINGS = {
    "b-frames.mp4": {},
    "b-frames.mkv": {},
    "b-frames.avi": {},
    "b-frames.flv": {},
    "b-frames.ts": {},
    "open-gop.mp4": {"options": X264_OPEN},
    "open-gop.mkv": {"options": X264_OPEN},
    "open-gop.avi": {"options": X264_OPEN},
    "open-gop.ts": {"options": X264_OPEN},
    "intra-refresh.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}},
    "hevc.mov": {"codec": "libx265", "options": X265_OPEN},
    "hevc-10-bit.mkv": {"codec": "libx265", "options": X265_OPEN, "pix_fmt": "yuv420p10le"},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "12", "preset": "12"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": MPEG},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": MPEG},
    "wmv2.wmv": {"codec": "wmv2", "options": {"g": "12"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "grey-16-bit.mkv": {"codec": "ffv1", "pix_fmt": "gray16le"},
    "animated.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "variable-rate.mp4": {"ticks": UNEVEN_TICKS},
    "variable-rate.mkv": {"ticks": UNEVEN_TICKS},
    "dropped-frames.avi": {"codec": "mpeg4", "ticks": UNEVEN_TICKS},
    "late-start.mp4": {"ticks": 300 + np.arange(COUNT)},
    "late-start.mkv": {"ticks": 300 + np.arange(COUNT)},
    "fragmented.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "no-index.mkv": {"muxer": {"live": "1"}},
}


def assert_matches_sequential_decode(path):
    expected = decode_all(path)
    assert probe(path).frames == len(expected)
    for start in range(len(expected)):
        indices = list(range(start, min(start + 2, len(expected))))
        assert np.array_equal(read_frames(path, indices, None), expected[indices]), f"from frame {start}"
    indices = [1, 1, len(expected) - 1]
    assert np.array_equal(read_frames(path, indices, None), expected[indices])
    return numbers_of(expected)


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("long") / "long.mp4", numbered(1200), options=X264_OPEN)


@pytest.mark.parametrize("name", ENCODINGS)
def test_seeking_gives_the_frames_of_a_sequential_decode(tmp_path, name):
    path = write_clip(tmp_path / name, numbered(COUNT, 64, 64), **ENCODINGS[name])
    assert assert_matches_sequential_decode(path) == list(range(COUNT))
    ticks = ENCODINGS[name].get("ticks", range(COUNT))
    assert probe(path).fps == pytest.approx(25 * (COUNT - 1) / (ticks[-1] - ticks[0]), rel=0.01)


@pytest.mark.parametrize("hidden", [7, 11, 12, 23])
def test_an_edit_list_hides_frames_that_the_header_counts(tmp_path, hidden):
    whole = write_clip(tmp_path / "whole.mp4", numbered(COUNT), options=X264_OPEN)
    path = remux(whole, tmp_path / "trimmed.mp4", shift=-hidden / 25)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == COUNT
    assert assert_matches_sequential_decode(path) == list(range(hidden, COUNT))


@pytest.mark.parametrize("suffix", [".ts", ".mkv", ".mp4"])
@pytest.mark.parametrize("drop", [5, 9])
def test_a_clip_cut_inside_an_open_gop_starts_at_its_first_keyframe(tmp_path, suffix, drop):
    options = {**X264_OPEN, "x264-params": X264_OPEN["x264-params"] + ":repeat-headers=1"}
    whole = write_clip(tmp_path / "whole.mp4", numbered(COUNT), options=options)
    path = remux(whole, tmp_path / f"cut{suffix}", drop=drop)
    assert numbers_of(read_frames(path, range(probe(path).frames), None)) == list(range(12, COUNT))


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_an_interrupted_download_serves_the_frames_that_arrived(tmp_path, name):
    path = write_clip(tmp_path / name, numbered(COUNT), muxer={"movflags": "faststart"} if "mp4" in name else None)
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[30]
    path.write_bytes(path.read_bytes()[: packet.pos + packet.size // 2])
    assert len(assert_matches_sequential_decode(path)) == 30


def test_transport_streams_joined_end_to_end_play_in_order(tmp_path):
    frames = numbered(COUNT)
    parts = [write_clip(tmp_path / "part.ts", part).read_bytes() for part in (frames[:24], frames[24:])]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert probe(path).frames == COUNT
    assert [numbers_of(read_frames(path, [index], None))[0] for index in range(COUNT)] == list(range(COUNT))


def test_a_stream_that_appears_midway_is_ignored(tmp_path):
    path = write_clip(tmp_path / "a.ts", numbered(400))
    other = write_clip(tmp_path / "b.ts", numbered(2), muxer={"mpegts_start_pid": "300"})
    path.write_bytes(path.read_bytes() + other.read_bytes())
    assert numbers_of(read_frames(path, [probe(path).frames - 1], None)) == [399 % 256]


def test_real_footage():
    assert probe(footage("bigbuckbunny.mp4")) == MediaInfo("video", 132, 1280, 720, 25.0)
    path = footage("bikes.mp4")
    expected = decode_all(path)
    indices = [0, 29, 30, 31, 140, 249]
    assert np.array_equal(read_frames(path, indices, None), expected[indices])
    for frame, small in zip(expected[indices], read_frames(path, indices, (68, 96)), strict=True):
        assert difference(small, np.asarray(ImageOps.fit(Image.fromarray(frame), (96, 68)))) < 2


@given(st.lists(st.integers(0, 1199), min_size=1, max_size=5).map(sorted))
def test_any_frames_of_a_long_clip_in_any_order_of_calls(long_clip, indices):
    assert numbers_of(read_frames(long_clip, indices, None)) == [index % 256 for index in indices]


def test_a_new_process_reads_only_the_end_of_a_probed_file(long_clip, tmp_path, monkeypatch):
    path = shutil.copy(long_clip, tmp_path)
    probe(path)
    timeline.recent_timelines.clear()
    monkeypatch.setattr("lightning_cosmos.media.containers.build_timeline", None)
    decoded = []
    monkeypatch.setattr(
        "lightning_cosmos.media.video.packets",
        lambda container, video: (decoded.append(packet) or packet for packet in container.demux(video) if packet.size),
    )
    assert numbers_of(read_frames(path, [1190], None)) == [1190 % 256]
    assert 0 < len(decoded) < 40


def test_a_damaged_seek_table_is_rebuilt(long_clip, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = shutil.copy(long_clip, tmp_path)
    probe(path)
    (saved,) = storage.cache_dir("timelines").iterdir()
    saved.write_bytes(damage(saved.read_bytes(), [(5000, 77)], 1))
    timeline.recent_timelines.clear()
    assert probe(path).frames == 1200


def test_a_replaced_file_is_read_afresh(long_clip, tmp_path):
    path = tmp_path / "clip.mp4"
    shutil.copy(long_clip, path)
    read_frames(path, [5], None)
    write_clip(path, numbered(30)[10:])
    assert probe(path).frames == 20
    assert numbers_of(read_frames(path, [5], None)) == [15]


def _read_numbers(path, starts):
    return [numbers_of(read_frames(path, [start], None))[0] for start in starts]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forks_and_threads_do_not_disturb_each_other(long_clip):
    starts = list(range(7, 1200, 97))
    expected = [start % 256 for start in starts]
    assert _read_numbers(long_clip, starts) == expected
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.starmap(_read_numbers, [(long_clip, starts)] * 4) == [expected] * 4
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(_read_numbers, [long_clip] * 3, [starts] * 3)) == [expected] * 3
    assert _read_numbers(long_clip, starts) == expected


@pytest.mark.parametrize(("turns", "mirrored"), list(itertools.product(range(4), [False, True])))
def test_rotation_and_flip_flags(tmp_path, turns, mirrored):
    stored = np.rot90(photo()[:, ::-1] if mirrored else photo(), -turns)
    path = write_clip(
        tmp_path / "phone.mov",
        [stored],
        **LOSSLESS,
        prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored),
    )
    assert (probe(path).height, probe(path).width) == (48, 64)
    assert np.array_equal(read_frames(path, [0], None)[0], photo())
    clean = write_image(tmp_path / "clean.png")
    assert difference(read_frames(path, [0], (24, 21)), read_frames(clean, [0], (24, 21))) < 1.5


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(tmp_path / f"photo{suffix}", exif=exif.tobytes())
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    assert expected.shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    assert probe(path) == MediaInfo("image", 1, expected.shape[1], expected.shape[0], 0.0)
    assert np.array_equal(read_frames(path, [0], None)[0], expected)


def test_non_square_pixels_are_stretched(tmp_path):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_clip(tmp_path / "wide.mp4", [photo(48, 32)], options={"crf": "1"}, prepare=anamorphic)
    assert (probe(path).height, probe(path).width) == (48, 64)
    assert difference(read_frames(path, [0], None)[0], photo()) < 7


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("tag", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593), (2, 0.299, 0.114)]
)
def test_colours_follow_the_matrix_and_range_tags(tmp_path, tag, red, blue, full_range):
    colour = np.array([220, 40, 90])
    r, g, b = colour / 255
    luma = red * r + (1 - red - blue) * g + blue * b
    chroma = np.array([(b - luma) / (2 - 2 * blue), (r - luma) / (2 - 2 * red)])
    yuv = [255 * luma, *(128 + 255 * chroma)] if full_range else [16 + 219 * luma, *(128 + 224 * chroma)]
    path = tmp_path / "colour.mp4"
    write_flat_clip(path, np.round(yuv).astype(np.uint8), "yuv444p", colorspace=tag, color_range=1 + full_range)
    for size in (None, (8, 8)):
        assert np.abs(read_frames(path, [0], size) - colour).max() <= 2


def write_flat_clip(path, yuv, pix_fmt, **tags):
    frame = av.VideoFrame(32, 32, pix_fmt)
    for plane, value in zip(frame.planes, yuv, strict=True):
        np.frombuffer(plane, yuv.dtype)[:] = value
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"qp": "0"}, width=32, height=32, pix_fmt=pix_fmt)
        for name, value in tags.items():
            setattr(stream, name, value)
            setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(("transfer", "reference_white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_white_is_not_washed_out_to_grey(tmp_path, transfer, reference_white):
    yuv = np.array([64 + 876 * reference_white, 512, 512], np.uint16)
    write_flat_clip(
        path := tmp_path / "hdr.mp4", yuv, "yuv420p10le", colorspace=9, color_primaries=9, color_trc=transfer
    )
    assert np.abs(read_frames(path, [0], None) - 232.0).max() <= 2  # 255 * 0.8 ** (1 / 2.4)


@pytest.mark.parametrize(
    ("name", "mode", "tolerance"),
    [("a.png", "RGBA", 0), ("a.png", "P", 4), ("a.gif", "P", 4), ("a.jpg", "CMYK", 3), ("a.tif", "CMYK", 0)]
    + [("a.bmp", "RGB", 0)],
)
def test_colour_modes_give_the_clean_picture(tmp_path, name, mode, tolerance):
    image = Image.fromarray(photo()).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(path := tmp_path / name, **({"quality": 95} if name == "a.jpg" else {}))
    assert probe(path) == MediaInfo("image", 1, 64, 48, 0.0)
    assert difference(read_frames(path, [0], None)[0], photo()) <= tolerance


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [("a.png", "u1", 1), ("a.png", "<u2", 257), ("a.tif", ">u2", 257), ("a.tif", "f4", 1 / 255)],
)
def test_grey_of_any_depth(tmp_path, name, dtype, scale):
    grey = photo()[..., 1]
    path = write_image(tmp_path / name, (grey.astype(float) * scale).astype(dtype))
    assert np.array_equal(read_frames(path, [0], None)[0], np.dstack([grey] * 3))


def test_transparency_shows_white(tmp_path):
    rgba = np.dstack([photo(), np.tile(np.arange(64, dtype=np.uint8) * 4, (48, 1))])
    expected = np.asarray(Image.alpha_composite(Image.new("RGBA", (64, 48), "white"), Image.fromarray(rgba)))[..., :3]
    for path in write_image(tmp_path / "a.png", rgba), write_clip(tmp_path / "a.mov", [rgba], "png", pix_fmt="rgba"):
        assert difference(read_frames(path, [0], None)[0], expected) < 0.1


@pytest.mark.parametrize("name", ["a.png", "a.mov"])
def test_resizing_keeps_the_aspect_crops_the_centre_and_does_not_alias(tmp_path, name):
    pixels = np.zeros((99, 297, 3), np.uint8)
    pixels[::2, 80:-80] = 255
    path = (
        write_image(tmp_path / name, pixels) if name == "a.png" else write_clip(tmp_path / name, [pixels], **LOSSLESS)
    )
    assert np.abs(read_frames(path, [0], (11, 11))[0, 1:-1] - 127.5).max() < 6
    assert read_frames(path, [0, 0], (400, 2)).shape == (2, 400, 2, 3)


def test_content_decides_the_kind_not_the_extension(tmp_path):
    assert probe(write_image(tmp_path / "a.mp4", format="JPEG")).kind == "image"
    assert probe(write_clip(tmp_path / "b.mp4", numbered(2)).rename(tmp_path / "b.png")).kind == "video"


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
@pytest.mark.parametrize(("rate", "typed"), [("16", 16), ("24000/1001", 23.976), ("30000/1001", 29.97)])
@pytest.mark.parametrize("count", [1, 2, 93])
def test_a_clip_of_n_frames_serves_n(tmp_path, suffix, rate, typed, count):
    path = write_clip(tmp_path / f"a{suffix}", numbered(count), fps=Fraction(rate))
    info = probe(path)
    for fps in (None, typed, info.fps):
        assert resampled_length(info, fps) == count
        assert source_indices(path, 0, count, fps) == list(range(count))


def test_resampling_takes_the_frame_on_screen(tmp_path):
    steady = write_clip(tmp_path / "steady.mkv", numbered(31), fps=30)
    assert source_indices(steady, 0, resampled_length(probe(steady), 10), 10) == list(range(0, 31, 3))
    assert source_indices(steady, 0, resampled_length(probe(steady), 60), 60) == sorted(2 * list(range(31)))
    uneven = write_clip(tmp_path / "uneven.mp4", numbered(6), fps=10, ticks=[20, 21, 22, 26, 27, 30])
    assert source_indices(uneven, 1, 10, 10) == [1, 2, 2, 2, 2, 3, 4, 4, 4, 5]
    assert source_indices(uneven, 1, 3, None) == [1, 2, 3]


def png_claiming(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIB4x", width, height, 8)) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a video or image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (footage("rocket.jpg").read_bytes()[:30000], "damaged"),
        (png_claiming(12000, 12000), "limit of 134,217,728 pixels"),
        (png_claiming(90000, 90000), "limit of 134,217,728 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_get_a_reason_and_a_remedy(tmp_path, content, reason):
    (path := tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UnreadableFile, match=reason) as caught:
        probe(path)
    assert "; " in str(caught.value)


def test_a_video_over_the_pixel_limit_is_refused(tmp_path):
    path = write_clip(tmp_path / "a.avi", numbered(2), "ffv1")
    path.write_bytes(path.read_bytes().replace(struct.pack("<II", 64, 48), struct.pack("<II", 12000, 12000)))
    with pytest.raises(UnreadableFile, match="pixels per frame"):
        probe(path)


def test_sound_alone_is_refused(tmp_path):
    with av.open(str(footage("bigbuckbunny.mp4"))) as reader, av.open(str(tmp_path / "a.mp4"), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.audio[0])
        packet = next(reader.demux(audio=0))
        packet.stream = stream
        writer.mux(packet)
    with pytest.raises(UnreadableFile, match="no video stream"):
        probe(tmp_path / "a.mp4")


def test_a_playlist_does_not_open_the_files_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.ts", numbered(5))
    (path := tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    assert len(decode_all(path)) == 5
    with pytest.raises(UnreadableFile, match="supported format"):
        probe(path)


def test_bad_requests(tmp_path):
    path = write_clip(tmp_path / "a.mp4", numbered(3))
    for indices, size in [([], None), ([-1], None), ([2, 1], None), ([0], (0, 4))]:
        with pytest.raises(InputError, match="must be"):
            read_frames(path, indices, size)
    with pytest.raises(UnreadableFile, match="has 3 frames"):
        read_frames(path, [3], None)
    with pytest.raises(UnreadableFile, match="missing"):
        read_frames(tmp_path / "gone.mp4", [0], None)


def test_a_storage_failure_is_not_taken_for_a_shorter_clip(long_clip, tmp_path):
    class FailingFile(io.BytesIO):
        def read(self, count):
            if 40_000 < self.tell() < 80_000:
                raise ConnectionError("reset")
            return super().read(count)

    path = shutil.copy(long_clip, tmp_path)
    with pytest.raises(UnavailableFile, match="reset"), Source(path) as source:
        source._file.close()
        source._file = FailingFile(long_clip.read_bytes())
        media.probe_source(source)
    assert probe(path).frames == 1200


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.jpg", "a.png", "a.tif"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_gives_frames_or_a_reason(tmp_path, name):
    is_image = name.endswith(("jpg", "png", "tif"))
    data = (write_image(tmp_path / name) if is_image else write_clip(tmp_path / name, numbered(14))).read_bytes()
    paths = (tmp_path / f"{number}{name}" for number in itertools.count())
    positions = st.integers(0, 900) | st.integers(-900, len(data))

    @settings(max_examples=30)
    @given(st.lists(st.tuples(positions, st.integers(0, 255)), max_size=12), st.sampled_from([1, 1, 1, 0.9, 0.3]))
    def check(edits, keep):
        (path := next(paths)).write_bytes(damage(data, edits, keep))
        try:
            frames = read_frames(path, [0, probe(path).frames - 1], (8, 12))
        except UnreadableFile as error:
            assert "\n" not in str(error)
        else:
            assert frames.shape == (2, 8, 12, 3)

    check()


def test_s3(bucket, long_clip):
    for path, indices in [(long_clip, [700, 701]), (footage("rocket.jpg"), [0])]:
        url = f"{bucket}/a [1]/é{path.suffix}"
        storage.copy(path, url)
        assert probe(url) == probe(path)
        assert np.array_equal(read_frames(url, indices, (24, 24)), read_frames(path, indices, (24, 24)))
