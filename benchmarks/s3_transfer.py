"""A 1 GB checkpoint to and from a local stand-in for S3 that adds 50 ms to each request, against a baseline: one part
at a time, or the package in another checkout. Saving includes reading back, and loading includes verifying.

python -m benchmarks.s3_transfer [--release CHECKOUT] [--rounds 3]
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time

SIZE = 10**9
LATENCY = 0.05
SPEEDS = {"no bandwidth cap": math.inf, "100 MB/s a connection": 100e6}
URL = "s3://bucket/a.ckpt"


def measure(one_at_a_time: bool) -> None:
    """Runs in a process of its own, with the package that is being timed on its path."""
    import resource

    import torch

    from lightning_cosmos import storage
    from lightning_cosmos.checkpoints import VerifiedCheckpointIO, load_checkpoint

    if one_at_a_time:  # S3 then goes through fsspec's own files, like any other store
        storage.is_s3 = lambda location: False
    weights = {str(number): torch.rand(SIZE // 400) for number in range(100)}
    storage.exists(URL)  # imports s3fs, and connects
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    began, cpu = time.monotonic(), time.process_time()
    VerifiedCheckpointIO().save_checkpoint({"state_dict": weights}, URL)
    saved = time.monotonic()
    loaded = load_checkpoint(URL)
    seconds = [saved - began, time.monotonic() - saved, time.process_time() - cpu]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    assert all(torch.equal(tensor, loaded["state_dict"][name]) for name, tensor in weights.items())
    print(json.dumps([*seconds, memory / 1024]))


def timed(checkout: str, way: str, port: int) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
        environment |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
        environment |= {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
        environment |= {"PYTHONPATH": checkout, "XDG_CACHE_HOME": cache}
        output = subprocess.check_output([sys.executable, __file__, "--measure", way], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def compare(release: str | None, rounds: int) -> None:
    from benchmarks.slow_store import serve

    here = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    ways = {"parallel": here, **({"release": release} if release else {"one part at a time": here})}
    for label, speed in SPEEDS.items():
        ours, theirs = multiprocessing.Pipe()
        store = multiprocessing.Process(target=serve, args=(theirs, SIZE + 10**7, LATENCY, speed), daemon=True)
        store.start()
        port, ratios = ours.recv(), []
        print(f"{SIZE / 1e9:g} GB, {LATENCY * 1000:g} ms a request, {label}, {os.cpu_count()} cores")
        for number in range(rounds):
            times = {}
            for way in sorted(ways, reverse=number % 2 == 1):  # neither always goes first
                up, down, cpu, memory = timed(ways[way], way, port)
                times[way] = (up, down, up + down)
                usage = f"CPU {cpu:5.2f} s, {memory:3.0f} MiB more memory, load average {os.getloadavg()[0]:.1f}"
                print(f"  {way:19}save {up:5.2f} s, load {down:5.2f} s, {usage}", flush=True)
            ratios.append([slow / fast for fast, slow in zip(*map(times.get, ways), strict=True)])
        for name, each in zip(("save", "load", "both"), zip(*ratios, strict=True), strict=True):
            print(f"  {name}: {statistics.median(each):.1f} times as fast ({min(each):.1f} to {max(each):.1f})")
        store.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure == "one part at a time")
    else:
        compare(options.release, options.rounds)


if __name__ == "__main__":
    main()
