"""Frames as an mp4, GIF or PNG file."""

import io
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin

from lightning_cosmos import storage
from lightning_cosmos.errors import require

SUFFIXES = (".mp4", ".gif", ".png")
OUTPUT_MARK = "Written by a lightning_cosmos command"  # a comment that keeps the file out of training data
_SHORTEST_GIF_DELAY = 2  # centiseconds; browsers play anything shorter at 10 fps
# x264's own choice of routines rounds differently on each processor, and with AVX-512 from one call to the next.
_X264 = {"crf": "16", "x264-params": "cpu-independent=1"}


def save_clip(clip: Any, out: storage.Location, *, fps: float = 16.0) -> None:
    """Write a uint8 clip (3, T, H, W) to an `.mp4`, a `.gif`, or a `.png` with the frames side by side.

    Example::

        save_clip(module.generate("a red disc moving left")[0], "disc.gif", fps=4)
    """
    is_one = clip.ndim == 4 and len(clip) == 3
    require(is_one, f"The clip is {tuple(clip.shape)}; give one of (3, T, H, W), such as generate(...)[0].")
    storage.write_bytes(out, encode_media(clip.permute(1, 2, 3, 0).cpu().numpy(), os.path.splitext(out)[1], fps))


def encode_media(frames: np.ndarray, suffix: str, fps: float, comment: str = "") -> bytes:
    """Encode uint8 RGB frames (T,H,W,3). A PNG shows them side by side."""
    _encode([frames], output := io.BytesIO(), suffix, fps, comment)
    return output.getvalue()


def write_media(chunks: Iterable[np.ndarray], out: storage.Location, fps: float, comment: str = "") -> None:
    """Write runs of such frames as one file. An mp4 is encoded as they come, in constant memory."""
    # The target is opened first, so that a bad place is found before any chunk is made. A store's cannot seek.
    with storage.open_atomic(out) as target, tempfile.TemporaryFile() as scratch:
        _encode(chunks, scratch, os.path.splitext(out)[1], fps, comment)
        scratch.seek(0)
        shutil.copyfileobj(scratch, target)


def read_comment(file: storage.Location) -> str:
    import av

    with storage.open_read(file) as stream:
        if os.path.splitext(file)[1].lower() == ".mp4":
            with av.open(stream, "r") as container:
                return container.metadata.get("comment", "")
        with Image.open(stream) as picture:
            return picture.info.get("Comment") or picture.info.get("comment", b"").decode()


def _encode(chunks: Iterable[np.ndarray], output: IO[bytes], suffix: str, fps: float, comment: str) -> None:
    suffix, frames = suffix.lower(), _frames_of(chunks)
    require(suffix in SUFFIXES, f"cannot write {suffix!r} files; use one of {', '.join(SUFFIXES)}")
    if suffix == ".png":
        Image.fromarray(np.concatenate(list(frames), axis=1)).save(output, "PNG", **noted(comment))
        return
    require(0.01 <= fps <= 1000, f"fps must be between 0.01 and 1000, not {fps}")
    (_encode_mp4 if suffix == ".mp4" else _encode_gif)(frames, output, fps, comment)


def _frames_of(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Copies, so that no chunk is held while the next is made."""
    for chunk in chunks:
        are_rgb = chunk.dtype == np.uint8 and chunk.ndim == 4 and chunk.shape[3] == 3 and chunk.size
        require(are_rgb, f"frames must be uint8 with shape (T,H,W,3), not {chunk.dtype} with shape {chunk.shape}")
        yield from map(np.copy, chunk)
        del chunk


def noted(comment: str) -> dict[str, Any]:
    """Pillow's options that store a comment in a PNG or JPEG."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", comment)
    return {"pnginfo": text, "comment": comment} if comment else {}


def _encode_gif(frames: Iterator[np.ndarray], output: IO[bytes], fps: float, comment: str) -> None:
    first, *rest = map(Image.fromarray, frames)
    # Delays are whole centiseconds. Rounding the running time, not each delay, keeps the speed right.
    times = [math.floor(100 * index / fps + 0.5) for index in range(len(rest) + 2)]
    delays = np.diff(times).clip(_SHORTEST_GIF_DELAY) * 10
    first.save(output, "GIF", save_all=True, append_images=rest, duration=delays.tolist(), loop=0, comment=comment)


def _encode_mp4(frames: Iterator[np.ndarray], output: IO[bytes], fps: float, comment: str) -> None:
    import av
    from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

    # yuv420p has no odd sizes, so repeat the last row or column.
    even = (np.pad(each, [(0, each.shape[0] % 2), (0, each.shape[1] % 2), (0, 0)], mode="edge") for each in frames)
    first = next(even)
    with av.open(output, "w", format="mp4") as container:
        container.metadata.update({"comment": comment} if comment else {})
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), _X264)
        stream.height, stream.width = first.shape[:2]
        stream.pix_fmt = "yuv420p"
        stream.thread_count = 1  # the bytes would depend on the number of cores
        # Players guess the colours of an untagged file, and not all alike.
        stream.colorspace, stream.color_range = Colorspace.ITU709, ColorRange.MPEG
        stream.color_primaries, stream.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        converter = VideoReformatter()
        for index, pixels in enumerate(itertools.chain([first], even)):
            frame = converter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT,
                threads=1,
            )
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
