"""How the cost of reading grows with a clip's length, and of indexing with the number of files.

python benchmarks/data_files.py [--files 100000] [--only seek|index]
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np

from lightning_cosmos.data.folders.index import scan
from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.media.writing import encode_media

FPS = 30
CLIP_FRAMES = 17
FETCHES = 40


def moving_pattern(frames: int, height: int, width: int) -> np.ndarray:
    blocks = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    picture = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return np.stack([np.roll(picture, index, axis=1) for index in range(frames)])


def make_many_files(folder: str | os.PathLike[str], count: int) -> None:
    """Write `count` captioned 32x32 files, 1,000 a subfolder. Every tenth is a clip of 17 frames, the rest are PNGs."""
    frames = moving_pattern(CLIP_FRAMES, 32, 32)
    clip, image = encode_media(frames, ".mp4", 16), encode_media(frames[:1], ".png", 16)
    for number in range(count):
        stem = Path(folder, f"{number // 1000:03d}", f"{number:07d}")
        if number % 1000 == 0:
            stem.parent.mkdir(parents=True, exist_ok=True)
        suffix, content = (".png", image) if number % 10 else (".mp4", clip)
        stem.with_suffix(suffix).write_bytes(content)
        stem.with_suffix(".txt").write_text(f"Coloured tiles slide to the right under even light, take {number}.")


def repeat_clip(source: Path, target: Path, times: int) -> None:
    """Copy the packets, so that a frame costs the same to decode in both files."""
    with av.open(str(target), "w") as writer:
        for turn in range(times):
            with av.open(str(source)) as reader:
                video = reader.streams.video[0]
                if turn == 0:
                    stream = writer.add_stream_from_template(video)
                for packet in reader.demux(video):
                    if packet.size:
                        shift = turn * (video.duration or 0)
                        packet.pts, packet.dts = (packet.pts or 0) + shift, (packet.dts or 0) + shift
                        packet.stream = stream
                        writer.mux(packet)


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def in_new_process(function: Callable[..., float], *arguments: Any) -> float:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def fetch_seconds(path: Path, start: int, size: tuple[int, int]) -> float:
    return seconds(read_frames, path, range(start, start + CLIP_FRAMES), size)


def measure_seeking(folder: Path, height: int, width: int) -> None:
    short, long = folder / f"short{height}.mp4", folder / f"long{height}.mp4"
    short.write_bytes(encode_media(moving_pattern(10 * FPS, height, width), ".mp4", FPS))
    repeat_clip(short, long, 60)
    size = (height // 2, width // 2)
    rng = np.random.default_rng(0)
    offsets = rng.integers(0, 10 * FPS - CLIP_FRAMES, FETCHES).tolist()
    # The same places within the repeated ten seconds, so the same distance from a keyframe.
    starts = [(offset, offset + 10 * FPS * int(rng.integers(60))) for offset in offsets]

    def compare(label: str, timer: Callable[[Path, int], float], pairs: list[tuple[int, int]]) -> None:
        timings = [(timer(short, early), timer(long, late)) for early, late in pairs]
        a, b = (1000 * statistics.median(column) for column in zip(*timings, strict=True))
        print(f"{width}x{height}, {label}: 10 s {a:.1f} ms, 10 min {b:.1f} ms, ratio {b / a:.2f}")

    def cold(path: Path, start: int) -> float:
        return in_new_process(fetch_seconds, path, start, size)

    compare("never indexed", cold, starts[:1])
    compare("indexed, new process", cold, starts[:15])
    assert probe(long).frames == 600 * FPS
    compare("later fetches", lambda path, start: fetch_seconds(path, start, size), starts)


def measure_indexing(folder: Path, count: int) -> None:
    make_many_files(folder, count)
    first, second = seconds(scan, folder), seconds(scan, folder)
    tracemalloc.start()
    index = scan(folder)
    kept, peak = (size / 2**20 for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    assert len(index.usable) == count
    (folder / "000/0000000.txt").write_text("A new caption.")
    edited = seconds(scan, folder)
    times = f"first scan {first:.1f} s, second {second:.2f} s, after one edit {edited:.2f} s"
    print(f"{count:,} files: {times}; the second peaks at {peak:.0f} MiB and keeps {kept:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--only", choices=["seek", "index"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        if arguments.only != "index":
            for height, width in (64, 64), (360, 640):
                measure_seeking(Path(scratch), height, width)
        if arguments.only != "seek":
            for count in arguments.files // 10, arguments.files:
                measure_indexing(Path(scratch, str(count)), count)


if __name__ == "__main__":
    main()
