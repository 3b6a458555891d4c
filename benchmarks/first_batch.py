"""Seconds from starting `cosmos fit` on a large folder until its first step is done.

python -m benchmarks.first_batch [FILES]
"""

import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.data_files import make_many_files


def seconds_to_first_step(data: str, run: str) -> float:
    command = [sys.executable, "-m", "lightning_cosmos", "fit", "--config=quickstart", f"--data.root={data}"]
    command += [f"--trainer.default_root_dir={run}", "--trainer.max_steps=1", "--validation=null", "--preview=null"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        (seconds,) = [time.monotonic() - began for line in process.stdout if line.startswith("Iteration 1: ")]
    return seconds


def main() -> None:
    files = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as folder:
        make_many_files(f"{folder}/data", files)
        make_many_files(f"{folder}/few", 20)
        print(f"first start: {seconds_to_first_step(f'{folder}/data', f'{folder}/first'):.1f} s", flush=True)
        times: dict[str, list[float]] = {"data": [], "few": []}
        for turn in range(9):
            for data, seconds in times.items():
                seconds.append(seconds_to_first_step(f"{folder}/{data}", f"{folder}/{data}-{turn}"))
    for name, seconds in zip(("later starts", "on 20 files"), times.values(), strict=True):
        print(f"{name}: median {statistics.median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}")


if __name__ == "__main__":
    main()
