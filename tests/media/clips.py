"""Real media files for tests, written and read back without the package's own code."""

import functools
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.footage import footage

X264 = {"preset": "veryfast", "x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
X264_OPEN = {**X264, "x264-params": X264["x264-params"] + ":open-gop=1"}
X265_OPEN = {"preset": "ultrafast", "x265-params": "keyint=12:bframes=4:open-gop=1:log-level=none:pools=none"}


@functools.cache
def photo(height=48, width=64):
    with Image.open(footage("chelsea.png")) as image:
        return np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.LANCZOS))


def numbered(count, height=48, width=64):
    """A panning photo, whose top rows show the frame's number in binary."""
    frames = np.stack([np.roll(photo(height, width), index, axis=1) for index in range(count)])
    bits = np.arange(count)[:, None] >> (np.arange(width) * 8 // width) & 1
    frames[:, :16] = 255 * bits[:, None, :, None]
    return frames


def numbers_of(frames):
    columns = (2 * np.arange(8) + 1) * frames.shape[2] // 16
    return ((frames[:, 8, columns, 1] > 127) @ (1 << np.arange(8))).tolist()


def write_clip(
    path, frames, codec="libx264", options=None, *, fps=25, pix_fmt="yuv420p", ticks=None, muxer=None, prepare=None
):
    """`ticks` are the frames' times in units of 1/fps; `prepare` is given the stream, to set its flags."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if options is None:
        options = X264 if codec == "libx264" else {}
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, Fraction(fps), dict(options))
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt
        stream.thread_count = 1
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), {3: "rgb24", 4: "rgba"}[pixels.shape[2]])
            frame.pts, frame.time_base = index if ticks is None else int(ticks[index]), 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo() if pixels is None else np.ascontiguousarray(pixels)).save(path, **options)
    return path


def remux(source, target, *, drop=0, shift=0):
    """Copy the packets after the first `drop`, `shift` seconds later, as a lossless trimming tool does."""
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in [packet for packet in reader.demux(video=0) if packet.size][drop:]:
            offset = round(shift / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
            writer.mux(packet)
    return target


def decode_all(path):
    """Every frame by a plain sequential decode."""
    frames = []
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for packet in container.demux(video=0):
            if not packet.is_corrupt:
                frames += packet.decode()
    flags = av.video.reformatter.Interpolation
    exact = flags.BICUBIC | flags.ACCURATE_RND | flags.BITEXACT | flags.FULL_CHR_H_INT
    converter = av.video.reformatter.VideoReformatter()
    return np.stack(
        [converter.reformat(f, format="rgb24", interpolation=exact, threads=1).to_ndarray() for f in frames]
    )


def difference(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).mean()


def damage(data, edits, keep):
    """Overwrite some bytes, then keep a share of the file."""
    damaged = bytearray(data)
    for position, value in edits:
        damaged[position % len(data)] = value
    return bytes(damaged[: round(len(data) * keep)])


def write_animation(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, **{"save_all": True, "append_images": rest, "duration": 40, **options})
    return path


def join(target, *parts):
    """The clips' packets one after another, as in a recording of a call or a broadcast."""
    with av.open(str(target), "w") as writer:
        stream, count = None, 0
        for part in parts:
            with av.open(str(part)) as reader:
                stream = stream or writer.add_stream_from_template(reader.streams.video[0], opaque=True)
                packets = [packet for packet in reader.demux(video=0) if packet.size]
                offset = round(Fraction(count + 5, 25) / packets[0].time_base) - packets[0].pts
                for packet in packets:
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    writer.mux(packet)
                count += len(packets)
    return target


def add_clean_aperture(path, width, height, right=0, down=0):
    """Put a `clap` box in the last track of an mp4 or mov file whose index comes last."""
    data = bytearray(path.read_bytes())
    terms = (term for value in (width, height, right, down) for term in Fraction(value).as_integer_ratio())
    box = struct.pack(">I4s8i", 40, b"clap", *terms)
    starts = [data.rfind(name) - 4 for name in (b"moov", b"trak", b"mdia\0", b"minf", b"stbl", b"stsd")]
    for start in [*starts, starts[-1] + 16]:  # the last is the sample entry
        size = int.from_bytes(data[start : start + 4])
        struct.pack_into(">I", data, start, size + len(box))
    data[start + size : start + size] = box
    path.write_bytes(data)
    return path
