"""Kill real runs at random moments, and compare each finished run with one that was never interrupted."""

import argparse
import itertools
import logging
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import boto3
from moto.server import ThreadedMotoServer

import tests.conftest  # noqa: F401 (dummy keys, and no metadata service)
from tests.checkpoints.kills import COUNTS, kill_then_finish, run_job
from tests.commands import assert_same_run

STEPS = 50
# Tenths of the kills on each kind of store. Two ranks take twice as long to start as one.
SHARES = {"fsdp": 1, "ddp": 1, "single": 3}


def soak_one(layout: str, store: str, kills: int, seed: int) -> Counter[str]:
    done: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        run_job(f"{folder}/unbroken", layout, STEPS)
        while left := kills - done.total():  # a run may finish before it has been killed often enough
            run = f"{folder if store == 'disk' else 's3://soak'}/{layout}-{left}"
            moments = list(itertools.islice(itertools.cycle(COUNTS), left))
            hits = kill_then_finish(run, layout, STEPS, moments, f"{seed} {layout} {store} {left}")
            assert_same_run(run, f"{folder}/unbroken")
            done.update(hits)
            print(f"{layout} on {store}: bit-identical after {len(hits)} kills {dict(Counter(hits))}", flush=True)
    return done


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("werkzeug").setLevel("ERROR")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    boto3.client("s3").create_bucket(Bucket="soak")
    began = time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(soak_one, layout, store, options.kills * share // 10, options.seed)
            for layout, share in SHARES.items()
            for store in ("disk", "S3")
        ]
        done = sum((job.result() for job in jobs), Counter[str]())
    print(f"{done.total()} kills in {time.monotonic() - began:.0f} s: {dict(done)}")


if __name__ == "__main__":
    main()
