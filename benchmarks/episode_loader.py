"""The episode loader's memory and speed, on LeRobot v2.1 datasets of two cameras that it writes itself.

python -m benchmarks.episode_loader memory   # after the first batch, for 100 and 10,000 episodes
python -m benchmarks.episode_loader speed    # on 640 x 480 AV1, with one worker and with --workers
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

CAMERAS = ("observation.images.top", "observation.images.wrist")
STEPS, FPS, WIDTH = 200, 30, 14


def write_video(path: Path, height: int, width: int) -> None:
    """A texture that pans, with sensor noise, encoded as LeRobot does by default."""
    os.environ["SVT_LOG"] = "1"
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(256, size=(height // 8, (width + STEPS) // 8, 3), dtype=np.uint8))
    texture = np.asarray(coarse.resize((width + STEPS, height), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
        for t in range(STEPS):
            picture = (texture[:, t : t + width] + random.normal(0, 2, (height, width, 1))).clip(0, 255)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture.astype(np.uint8), "rgb24")))
        container.mux(stream.encode(None))


def write_dataset(root: Path, episodes: int, height: int, width: int) -> str:
    """Each episode has numbers of its own, and a link to one video."""
    for folder in ("meta", "data", *CAMERAS):
        (root / folder).mkdir(parents=True)
    write_video(video := root.with_suffix(".mp4"), height, width)
    random, rows = np.random.default_rng(0), np.arange(STEPS)
    for number in range(episodes):
        columns = {name: list(random.random((STEPS, WIDTH), np.float32)) for name in ("action", "observation.state")}
        columns |= {"timestamp": rows / FPS, "episode_index": 0 * rows + number, "task_index": 0 * rows}
        pq.write_table(pa.table(columns), root / f"data/{number}.parquet")
        for camera in CAMERAS:
            os.link(video, root / f"{camera}/{number}.mp4")
    features = {camera: {"dtype": "video", "shape": [height, width, 3]} for camera in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": [WIDTH]} for name in ("action", "observation.state")}
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    (root / "meta/info.json").write_text(
        json.dumps({"codebase_version": "v2.1", "fps": FPS, "features": features} | paths)
    )
    lines = (json.dumps({"episode_index": number, "tasks": ["pan"], "length": STEPS}) for number in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "pan"}))
    return str(root)


def batches(root: str, workers: int) -> object:
    from lightning_cosmos.data import EpisodeDataModule

    data = EpisodeDataModule(
        root, chunk_size=16, height=224, width=224, batch_size=8, num_workers=workers, frame_cache_mb=0
    )
    data.setup()
    return iter(data.train_dataloader())


def first_batch(root: str) -> tuple[float, float]:
    began = time.monotonic()
    next(batches(root, 0))
    return time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder: Path) -> None:
    roots = {count: write_dataset(folder / f"episodes-{count}", count, 64, 64) for count in (100, 10_000)}
    for start in ("first", "second"):
        peaks = []
        for count, root in roots.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, peak = fresh.submit(first_batch, root).result()
            peaks.append(peak)
            print(f"{start} start, {count:,} episodes: {seconds:.1f} s, peak {peak:.0f} MiB ({peak / peaks[0]:.2f}x)")


def speed(folder: Path, workers: int) -> None:
    root = write_dataset(folder / "episodes", 100, 480, 640)
    for count in (1, workers):
        loader = batches(root, count)
        for _ in range(4 * count):  # past those that were fetched ahead
            next(loader)
        began, samples = time.monotonic(), 0
        while (seconds := time.monotonic() - began) < 8:
            samples += len(next(loader)["actions"])
        print(f"{count} workers: {samples / seconds:.0f} samples/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("memory", "speed"))
    parser.add_argument("--workers", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        memory(Path(folder)) if options.what == "memory" else speed(Path(folder), options.workers)


if __name__ == "__main__":
    main()
