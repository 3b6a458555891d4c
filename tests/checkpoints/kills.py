"""Killing real runs at random moments. For a soak: python -m tests.checkpoints.kills [KILLS] [SEED]"""

import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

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
        os.killpg(0, self.number) if self.target == "all" else os.kill(os.getpid(), self.number)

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
            {"accumulation": (8, 10, 11, 13, 14), "save": range(1, 2500), "clock": range(1, 900)}[moment]
        )
        plan = {"PLAN": f"{moment} {count} {signal.SIGKILL:d} all"}
        with started("-m", "lightning_cosmos", *command(run, layout, steps), env=plan) as process:
            output = process.communicate(timeout=400)[0]
        assert process.returncode in (0, -signal.SIGKILL), output
        hits += [moment] * (process.returncode != 0)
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
    done, began, steps, number = Counter(), time.monotonic(), 40, 0
    with tempfile.TemporaryDirectory() as folder:
        while sum(done.values()) < kills:
            layout, place = ("single", "ddp", "fsdp")[number // 2 % 3], (folder, "s3://soak")[number % 2]
            if not Path(folder, layout).exists():
                cosmos(command(Path(folder, layout), layout, steps))
            moments = (MOMENTS * 3)[: kills - sum(done.values())]
            hits = kill_then_finish(f"{place}/run{number}", layout, steps, moments, 1000 * seed + number)
            assert_same_run(f"{place}/run{number}", Path(folder, layout))
            done.update(hits)
            number += 1
            print(
                f"{layout} on {'S3' if '://' in place else 'disk'}: bit-identical after {len(hits)} kills", flush=True
            )
    print(f"{sum(done.values())} kills in {number} runs, {time.monotonic() - began:.0f} s: {dict(done)}")


if __name__ == "__main__":
    soak(*map(int, sys.argv[1:]))
