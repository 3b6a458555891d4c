"""Killing real runs at random moments. For a soak: python -m tests.checkpoints.kills [KILLS] [SEED]"""

import itertools
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from lightning.pytorch import Callback

from lightning_cosmos.checkpoints import format
from tests.runs import arguments, assert_same_run, cosmos, started

MOMENTS = ("accumulation", "save", "clock")


class Assassin(Callback):
    """Sends a signal to its own job, as the environment's PLAN says: moment, count, signal, and a rank or "all"."""

    def on_train_start(self, trainer, pl_module):
        self.moment, count, number, target = os.environ.get("PLAN", "never 0 0 all").split()
        self.left, self.number, self.target = int(count), int(number), target
        if target not in ("all", str(trainer.global_rank)) or (target == "all" and trainer.global_rank):
            self.moment = "never"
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

    def on_after_backward(self, trainer, pl_module):
        if self.moment == "accumulation":
            self.tick()
        elif self.moment == "clock":
            self.moment = "never"
            threading.Timer(self.left / 1000, self.strike).start()


def command(run, layout, steps):
    changes = {"trainer.accumulate_grad_batches": 3, "data.num_workers": 1, "trainer.max_steps": steps}
    changes |= {"trainer.log_every_n_steps": 3, "validation.every_n": 5, "checkpoint.keep": 1}
    return [*arguments(run, changes, layout), f"--trainer.callbacks+={__spec__.name}.Assassin"]


def kill_then_finish(run, layout, steps, moments, seed):
    """Returns the moments at which a run really died."""
    chance, hits = random.Random(seed), []
    for moment in moments:
        count = chance.choice(
            {"accumulation": (8, 10, 11, 13, 14), "save": range(1, 1500), "clock": range(1, 900)}[moment]
        )
        plan = {"PLAN": f"{moment} {count} {signal.SIGKILL:d} all"}
        with started("-m", "lightning_cosmos", *command(run, layout, steps), env=plan) as process:
            output = process.communicate(timeout=400)[0]
        assert process.returncode in (0, -signal.SIGKILL), output
        if process.returncode == 0:
            return hits
        hits.append(moment)
    cosmos(command(run, layout, steps))
    return hits


def soak(kills=100, seed=0):
    import boto3
    from moto.server import ThreadedMotoServer

    import tests.conftest  # noqa: F401 (dummy keys, and no metadata service)

    logging.getLogger("werkzeug").setLevel("ERROR")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    boto3.client("s3").create_bucket(Bucket="soak")
    steps, done, began = 50, Counter(), time.monotonic()
    cases = list(itertools.product(("fsdp", "ddp", "single"), ("disk", "S3")))

    def one_case(number):
        layout, place = cases[number]
        left = len(range(number, kills, len(cases)))
        with tempfile.TemporaryDirectory() as folder:
            cosmos(command(f"{folder}/unbroken", layout, steps))
            while left > 0:  # a run may finish before it has been killed often enough
                run = f"{folder if place == 'disk' else 's3://soak'}/{layout}-{left}"
                moments = list(itertools.islice(itertools.cycle(MOMENTS), left))
                hits = kill_then_finish(run, layout, steps, moments, f"{seed} {number} {left}")
                assert_same_run(run, f"{folder}/unbroken")
                done.update(hits)
                left -= len(hits)
                print(f"{layout} on {place}: bit-identical after {len(hits)} kills", flush=True)

    with ThreadPoolExecutor(min(os.cpu_count(), len(cases))) as pool:
        list(pool.map(one_case, range(len(cases))))
    print(f"{done.total()} kills in {time.monotonic() - began:.0f} s: {dict(done)}")


if __name__ == "__main__":
    soak(*map(int, sys.argv[1:]))
