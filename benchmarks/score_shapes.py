"""Whether a run on the world of shapes has learnt it: text-to-video follows the caption, video2world the motion.

python -m benchmarks.score_shapes RUN [--samples N] [--guidance G] [--steps N] [--gif FILE]
"""

import argparse
import itertools
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.callbacks.sample_preview import tile
from lightning_cosmos.data.folders.shapes import COLOURS, DIRECTIONS, SHAPES, draw_clip
from lightning_cosmos.errors import CosmosError, require
from lightning_cosmos.media.frames import read_frames
from lightning_cosmos.media.writing import encode_media
from lightning_cosmos.modules import DiffusionModule, load_module

GIVEN_FRAMES = 2
UNSEEN_SEED = 1  # the training world is drawn with 0
BATCH_SIZE = 128
FPS = 8

BRIGHT = 128  # halfway between the background's and a shape's strongest channel
# Lengths are shares of the picture's side. A true shape covers 0.13 or 0.16 of the picture and travels 0.4.
MIN_AREA, MAX_AREA = 0.08, 0.24
MAX_SPREAD = 1.15  # RMS radius, over that of a solid disc of the same area; a square has 1.02
MAX_COLOUR_ERROR = 0.3  # RMS distance between tints; the closest two colours are 0.78 apart
MIN_TRAVEL = 0.25
MAX_DRIFT = 0.08


class Scene(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"


SCENES = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS)]


class Verdict(NamedTuple):
    """Colour and direction count only if one solid shape is present in every frame."""

    present: bool
    colour: bool
    direction: bool

    @property
    def correct(self) -> bool:
        return self.colour and self.direction


def tint(rgb: np.ndarray) -> np.ndarray:
    """Colour without brightness, since a shape's edge is darker than its middle."""
    return rgb / rgb.max(axis=-1, keepdims=True)


def judge(clip_CTHW: Tensor, scene: Scene) -> Verdict:
    centres, coloured = [], True
    for frame_HWC in clip_CTHW.permute(1, 2, 3, 0).numpy().astype(float):
        inside = frame_HWC.max(axis=-1) > BRIGHT
        area = inside.mean()
        if not MIN_AREA <= area <= MAX_AREA:
            return Verdict(False, False, False)
        points_xy = ((np.argwhere(inside) + 0.5) / inside.shape)[:, ::-1]
        if math.sqrt(points_xy.var(axis=0).sum()) > MAX_SPREAD * math.sqrt(area / (2 * math.pi)):
            return Verdict(False, False, False)
        tint_errors = tint(frame_HWC[inside]) - tint(np.array(COLOURS[scene.colour]))
        coloured &= math.sqrt(np.square(tint_errors).sum(axis=-1).mean()) <= MAX_COLOUR_ERROR
        centres.append(points_xy.mean(axis=0))
    right, down = DIRECTIONS[scene.direction]
    along, across = np.array(centres) @ (right, down), np.array(centres) @ (down, right)
    never_back = np.diff(along).min() >= -0.5 / min(clip_CTHW.shape[2:])  # half a pixel is rounding
    moves = never_back and along[-1] - along[0] >= MIN_TRAVEL and np.ptp(across) <= MAX_DRIFT
    return Verdict(True, coloured, bool(moves))


def unseen_clips(scenes: Sequence[Scene], frames: int, height: int, width: int) -> Tensor:
    """uint8 (B, C, T, H, W). They go through mp4 files, so that codec and resizing are those of training."""
    random, clips = np.random.RandomState(UNSEEN_SEED), []
    with tempfile.TemporaryDirectory() as folder:
        for number, scene in enumerate(scenes):
            file = Path(folder, f"{number}.mp4")
            file.write_bytes(encode_media(draw_clip(*scene, frames, random), ".mp4", FPS))
            clips.append(read_frames(file, range(frames), (height, width)))
    return torch.from_numpy(np.stack(clips)).permute(0, 4, 1, 2, 3)


def prediction_errors(predicted_BCTHW: Tensor, true_BCTHW: Tensor) -> tuple[float, float]:
    """Mean squared error after the given frames, on a scale of 0 to 1: the prediction's, and that of standing still."""
    future = true_BCTHW[:, :, GIVEN_FRAMES:] / 255
    guesses = predicted_BCTHW[:, :, GIVEN_FRAMES:], true_BCTHW[:, :, GIVEN_FRAMES - 1 : GIVEN_FRAMES]
    error, repeat_error = ((guess / 255 - future).square().mean().item() for guess in guesses)
    return error, repeat_error


def draw(module: DiffusionModule, scenes: Sequence[Scene], given: Tensor | None, **options: Any) -> Tensor:
    batches = []
    for start in range(0, len(scenes), BATCH_SIZE):
        part = slice(start, start + BATCH_SIZE)
        captions = [scene.caption for scene in scenes[part]]
        with torch.autocast(module.device.type, torch.bfloat16, enabled=module.device.type == "cuda"):
            clips = module.generate(captions, given=None if given is None else given[part], seed=start, **options)
        batches.append(clips.cpu())
    return torch.cat(batches)


def report(run: str, samples: int, guidance: float, steps: int, gif: str | None) -> None:
    require(samples >= 1, f"--samples is {samples}; use 1 or more.")
    require(gif is None or gif.lower().endswith(".gif"), f"--gif is {gif}; give a name that ends in .gif.")
    module = load_module(run).to("cuda" if torch.cuda.is_available() else "cpu")
    frames, height, width = module.clip_size or (0, 0, 0)
    require(
        frames > GIVEN_FRAMES and height == width,
        f"This run has clips of {frames}x{height}x{width}. Score one on square clips of over {GIVEN_FRAMES} frames.",
    )
    scenes = list(itertools.islice(itertools.cycle(SCENES), samples))
    options = {"steps": steps, "guidance": guidance}
    print(f"{samples} samples of {frames}x{height}x{width}, {steps} steps, guidance {guidance:g}, on {module.device}")

    clips = draw(module, scenes, None, **options)
    verdicts = [judge(clip, scene) for clip, scene in zip(clips, scenes, strict=True)]
    present, colour, direction = np.mean(verdicts, axis=0)
    print(
        f"text-to-video: {np.mean([verdict.correct for verdict in verdicts]):.1%} show the named colour and direction "
        f"(a shape in every frame {present:.1%}, colour {colour:.1%}, direction {direction:.1%})"
    )

    truth = unseen_clips(scenes, frames, height, width)
    error, repeat_error = prediction_errors(draw(module, scenes, truth[:, :, :GIVEN_FRAMES], **options), truth)
    print(
        f"video2world: {error / repeat_error:.3f} of the error of repeating the last given frame "
        f"(mean squared error {error:.5f} against {repeat_error:.5f})"
    )

    if gif:
        # Fixed by caption, not picked by score: a row a colour, a column a direction, and the two shapes in turn.
        grid = itertools.product(enumerate(COLOURS), enumerate(DIRECTIONS))
        shown = [SCENES.index(Scene(c, SHAPES[(row + column) % len(SHAPES)], d)) for (row, c), (column, d) in grid]
        pictures = tile(clips[[index for index in shown if index < samples]])
        storage.write_bytes(gif, encode_media(pictures.numpy(), ".gif", FPS))
        print(f"Wrote {gif}: rows {', '.join(COLOURS)}; columns {', '.join(DIRECTIONS)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.score_shapes", description=__doc__.partition("\n")[0])
    parser.add_argument("run", help="a run folder or a checkpoint")
    parser.add_argument("--samples", type=int, default=256, help=f"of each task, over {len(SCENES)} captions in turn")
    parser.add_argument("--guidance", type=float, default=1.0, help="0 is none")
    parser.add_argument("--steps", type=int, default=20, help="sampler steps")
    parser.add_argument("--gif", help="write a grid of text-to-video samples here")
    try:
        report(**vars(parser.parse_args(argv)))
    except CosmosError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
