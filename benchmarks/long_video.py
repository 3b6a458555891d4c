"""Peak memory of `cosmos sample` for 2 chunks and for 20. Fails if 20 take over 10% more.

    python -m benchmarks.long_video [RUN [options of sample]]

Without a run it uses a small network on pixels with chunks of 93 frames, so that the frames are a large part of the
memory. Each length is sampled in a process of its own. Linux only.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lightning_cosmos.cli.main import main as cosmos

SMALL = ["--model.net.num_layers=1", "--model.net.patch_size=[1,32,32]", "--model.net.max_size=[128,256,256]"]
SMALL += ["--data.height=32", "--data.width=32", "--data.demo_files=8", "--preview=null", "--trainer.max_steps=1"]
CHUNK = ["--num_frames=93", "--height=256", "--width=256", "--steps=1", "--guidance=0"]


def measure(arguments: list[str]) -> None:
    assert cosmos(["sample", *arguments]) == 0
    gpu = torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_available() else 0
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, gpu)


def peaks(arguments: list[str], chunks: int, folder: str) -> list[float]:
    """MiB on the host and on the GPU."""
    options = [*arguments, "--prompt=a disc", *["--then=a disc"] * (chunks - 1), f"--out={Path(folder, 'a.mp4')}"]
    call = f"from benchmarks.long_video import measure; measure({options!r})"
    said = subprocess.run([sys.executable, "-c", call], check=True, stdout=subprocess.PIPE, text=True).stdout
    host, gpu = map(float, said.splitlines()[-1].split())
    print(f"{chunks:2} chunks: {host:.0f} MiB on the host, {gpu:.0f} MiB on the GPU")
    return [host, gpu]


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        if not arguments:
            fit = ["fit", "--config=quickstart", *SMALL, f"--trainer.default_root_dir={folder}/run"]
            subprocess.run([sys.executable, "-m", "lightning_cosmos", *fit], check=True, stdout=subprocess.DEVNULL)
        short, long = (peaks(arguments or [f"{folder}/run", *CHUNK], chunks, folder) for chunks in (2, 20))
    return any(more > 1.1 * less for less, more in zip(short, long, strict=True))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
