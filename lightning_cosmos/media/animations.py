"""Animated WebP, PNG and AVIF files as clips. Each frame is drawn over the last, so they are read from the start."""

import io
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageSequence

from lightning_cosmos.media.flaws import plain_png
from lightning_cosmos.media.pictures import Size, fit, open_image, upright
from lightning_cosmos.media.timeline import Timeline
from lightning_cosmos.storage.reading import Source, UnreadableFile

# Browsers show a frame for 100 ms if it asks for 10 ms or less.
_TOO_SHORT_MS, _DEFAULT_MS = 10, 100


def build_timeline(source: Source) -> Timeline:
    """Every frame is decoded, since that is how its duration is learnt."""
    durations: list[float] = []
    with open_image(source) as image:
        for frame in _frames(source, image):
            frame.load()
            if not durations:
                height, width = upright(frame).shape[:2]
            duration = frame.info.get("duration", 0)
            durations.append(duration if duration > _TOO_SHORT_MS else _DEFAULT_MS)
    if not durations:
        raise UnreadableFile("the animation is damaged (it has no whole frame); copy or export it again")
    seconds = np.cumsum([0, *durations]) / 1000
    no_packets = np.empty(0, np.int32)
    fps = 1000 * len(durations) / sum(durations)
    return Timeline(seconds[:-1], no_packets, no_packets, fps, height, width, is_revised=True)


def read_animation(source: Source, indices: Sequence[int], size: Size | None) -> np.ndarray:
    with open_image(source) as image:
        needed = itertools.islice(_frames(source, image), indices[-1] + 1)
        frames = {index: fit(upright(frame), size) for index, frame in enumerate(needed) if index in indices}
        return np.stack([frames[index] for index in indices])


def _frames(source: Source, image: Image.Image) -> Iterator[Image.Image]:
    return _png_frames(source, image.info.get("exif", b"")) if image.format == "PNG" else ImageSequence.Iterator(image)


def _png_frames(source: Source, exif: bytes) -> Iterator[Image.Image]:
    """By FFmpeg, because Pillow blends half-transparent frames wrongly."""
    import av  # PyAV loads with the first clip

    source.seek(0)
    options = {"default_fps": str(1000 // _DEFAULT_MS)}
    with av.open(io.BytesIO(plain_png(source.read())), "r", "apng", options, metadata_errors="replace") as container:
        video = container.streams.video[0]
        video.codec_context.thread_count = 1
        for frame in container.decode(video):
            image = Image.fromarray(frame.to_ndarray(format="rgba", threads=1))
            image.info.update(exif=exif, duration=float(1000 * frame.duration * (video.time_base or 0)))
            yield image
