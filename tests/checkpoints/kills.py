"""Killing real runs at random moments. `benchmarks/soak.py` does it at length."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from lightning.pytorch import Callback

from lightning_cosmos.checkpoints import format
from lightning_cosmos.cli.main import main
from tests.commands import LAYOUTS, arguments, free_port

# When to strike: after so many micro-batches, writes into a checkpoint, milliseconds of training, or
# milliseconds since the config was parsed.
COUNTS = {"accumulation": (8, 10, 11, 13, 14), "save": range(1, 1500), "clock": range(1, 900), "start": range(1, 900)}


class Assassin(Callback):
    """Sends a signal to its own job, as the environment's PLAN says: moment, count, signal, and a rank or "all"."""

    def __init__(self):
        self.moment, count, number, target = os.environ.get("PLAN", "never 0 0 all").split()
        self.left, self.number, self.target = int(count), int(number), target
        if os.environ.get("LOCAL_RANK", "0") != target.replace("all", "0"):
            self.moment = "never"
        if self.moment == "start":
            self.strike_later()

    def on_train_start(self, trainer, pl_module):
        if self.moment == "save":
            write = format._SealingWriter.write
            format._SealingWriter.write = lambda writer, data: (self.tick(), write(writer, data))[1]

    def tick(self):
        self.left -= 1
        if self.left == 0:
            self.strike()

    def strike(self):
        target = -os.getpgrp() if self.target == "all" else os.getpid()
        # From another process, like a scheduler's: loader workers obey a SIGTERM from their own parent.
        subprocess.run(["sh", "-c", f"kill -{self.number} {target}"], check=True, start_new_session=True)

    def strike_later(self):
        self.moment = "never"
        threading.Timer(self.left / 1000, self.strike).start()

    def on_after_backward(self, trainer, pl_module):
        if self.moment == "accumulation":
            self.tick()
        elif self.moment == "clock":
            self.strike_later()


def command(run, layout, steps):
    changes = {"trainer.accumulate_grad_batches": 3, "data.num_workers": 1, "trainer.max_steps": steps}
    changes |= {"trainer.log_every_n_steps": 3, "validation.every_n": 5, "checkpoint.keep": 1}
    return [*arguments(run, changes, layout), f"--trainer.callbacks+={__name__}.Assassin"]


def _rank(argv, environment, leader, log):
    os.environ.clear()
    os.environ.update(environment)
    while True:  # the job is one process group, which its leader may not have made yet
        with suppress(PermissionError):
            os.setpgid(0, leader)
            break
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    multiprocessing.set_start_method("fork", force=True)
    sys.exit(main([*argv, "--traceback"]))


def run_job(run, layout, steps, plan=None):
    """Whether it was killed. The ranks fork from a process that has done the imports, which take longer than a run."""
    forks, ranks = multiprocessing.get_context("forkserver"), []
    forks.set_forkserver_preload([__name__, "lightning_cosmos.cli.fit", "torch._dynamo", "av", "s3fs"])
    size = LAYOUTS[layout][1].get("trainer.devices", 1)
    environment = {**os.environ, "MASTER_PORT": str(free_port()), **({"PLAN": plan} if plan else {})}
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            for rank in range(size):
                job = (command(run, layout, steps), environment | {"LOCAL_RANK": str(rank)})
                ranks.append(forks.Process(target=_rank, args=(*job, ranks[0].pid if ranks else 0, log.name)))
                ranks[-1].start()
            for process in ranks:
                process.join(300)
            codes = {process.exitcode for process in ranks}
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ranks[0].pid, signal.SIGKILL)
        assert codes <= {0, -signal.SIGKILL}, log.read()
    return codes != {0}


def kill_then_finish(run, layout, steps, moments, seed):
    """Returns the moments at which the run really died."""
    chance, hits = random.Random(seed), []
    for moment in moments:
        if not run_job(run, layout, steps, f"{moment} {chance.choice(COUNTS[moment])} {signal.SIGKILL:d} all"):
            return hits
        hits.append(moment)
    assert not run_job(run, layout, steps)
    return hits
