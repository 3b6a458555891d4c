"""Train a world model of PushT, hold its 32-step rollouts against repeating a frame, and film one beside the truth.

python -m benchmarks.action_pusht pusht_states.npz FOLDER [options of cosmos fit]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from lightning_cosmos.evaluation.tables import as_text
from lightning_cosmos.media.writing import write_media
from lightning_cosmos.robots.pusht import build_pusht
from lightning_cosmos.runs import evaluate_runs, sample_run

STEPS = 32


def add_repeated_frame(gif: Path) -> None:
    """On the right of the true video and the predicted one."""
    with Image.open(gif) as image:
        frames = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(image)])
        fps = 1000 / image.info["duration"]
    repeated = frames[:1, :, : frames.shape[2] // 2].repeat(len(frames), axis=0)
    write_media([np.concatenate([frames, repeated], axis=2)], gif, fps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("demonstrations", help="as for `cosmos pusht`")
    parser.add_argument("folder", type=Path, help="for the dataset, the run and the GIF")
    parser.add_argument("--rollouts", type=int, default=64)
    arguments, options = parser.parse_known_args()
    data, run, gif = (arguments.folder / name for name in ("data", "run", "action_pusht.gif"))
    if run.exists():
        parser.error(f"{run} would be resumed, and its time would be too short. Remove it.")
    if not (data / "meta/info.json").exists():
        build_pusht(arguments.demonstrations, data)

    began, command = time.monotonic(), [sys.executable, "-m", "lightning_cosmos", "fit", "--config=action_pusht"]
    subprocess.run([*command, f"--data.root={data}", f"--trainer.default_root_dir={run}", *options], check=True)
    seconds = time.monotonic() - began
    (result,) = results = evaluate_runs(run, samples=arguments.rollouts, rollout_frames=STEPS, features=None)
    sample_run(run, gif, frames=1 + STEPS, zoom=2)
    add_repeated_frame(gif)
    print(as_text(results))
    print(
        f"\n{result['iteration']} steps in {seconds:.0f} s. Over {STEPS} frames, the PSNR is {result['psnr']:.2f} dB,"
    )
    print(f"{result['psnr'] - result['repeat_psnr']:+.2f} dB against repeating the last frame.")


if __name__ == "__main__":
    main()
