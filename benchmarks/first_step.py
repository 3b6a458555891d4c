"""From the command to the end of the first step of the 2B model: a cold start, and that run resumed.

python -m benchmarks.first_step
"""

import os
import signal
import subprocess
import sys
import tempfile
import time

from benchmarks.timing import machine
from benchmarks.workloads import REFERENCE, fit_command

_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def first_step(command: list[str], environment: dict[str, str], finish: bool) -> tuple[float, float]:
    """The seconds since the command, and those of the step alone."""
    began, seconds = time.monotonic(), None
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True) as run:
        assert run.stdout is not None
        for line in run.stdout:
            print(f"{time.monotonic() - began:6.1f} s  {line}", end="", file=sys.stderr)
            if seconds is None and line.startswith("Iteration "):
                seconds = time.monotonic() - began, float(line.split()[-2])
                if not finish:
                    os.killpg(run.pid, signal.SIGKILL)
    if seconds is None or (finish and run.returncode):
        raise RuntimeError(f"{' '.join(command)} failed")
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        environment = {name: value for name, value in os.environ.items() if name not in _COMPILER_CACHES}
        environment |= {"XDG_CACHE_HOME": f"{folder}/home", "TRITON_HOME": f"{folder}/home"}
        command = fit_command(REFERENCE, folder, {"validation": None, "preview": None})
        cold = first_step([*command, "--trainer.max_steps=2"], environment, finish=True)
        resumed = first_step(command, environment, finish=False)
    print(machine())
    for name, first, second in zip(("From the command", "The step alone"), cold, resumed, strict=True):
        print(f"{name}: cold {first:.1f} s; resumed {second:.1f} s, which is {second / first:.2f} of it.")


if __name__ == "__main__":
    main()
