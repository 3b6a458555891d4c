"""One rank's share of a split job on one GPU, and single-GPU jobs, beside what `cosmos fit --dry-run` expects.

python -m benchmarks.context_parallel [CASE ...]
"""

import argparse
from dataclasses import replace
from typing import Any

from benchmarks.timing import machine
from benchmarks.workloads import (
    FULL_SIZE_2B,
    FULL_SIZE_14B,
    LONG_CLIP,
    LONG_CLIP_FULL,
    REFERENCE,
    Workload,
    as_flags,
    time_fit,
)
from lightning_cosmos.runs.dry_run.cards import GIB, chosen_card
from lightning_cosmos.runs.dry_run.estimates import memory, seconds
from lightning_cosmos.runs.dry_run.job import read_job

LEAST = {"model.activation_checkpointing": True}
CASES: dict[str, tuple[Workload, int, dict[str, Any]]] = {
    "14b-lora": (FULL_SIZE_14B, 8, {}),
    "14b-full": (FULL_SIZE_14B, 8, {"model.lora": None}),
    "2b-full": (FULL_SIZE_2B, 2, {}),
    "short": (REFERENCE, 1, {}),
    "long-lora": (LONG_CLIP, 1, LEAST),
    "long-full": (LONG_CLIP_FULL, 1, {}),
}


def row(name: str) -> str:
    (workload, ranks, options), card = CASES[name], chosen_card(None)
    job = read_job(as_flags(workload, {**workload.options, **options, "data.cache": "cache", "preview": None}), ranks)
    needed = memory(job, card)
    lone = {"ranks": ranks} if ranks > 1 else {}
    measured = time_fit(workload, options | lone, window=2, windows=1)
    # The run divides the sum of all ranks' seconds by their number, and the others added none.
    computing = ranks * job.batch_size * job.accumulation / measured.samples_per_sec
    expected = seconds(job, card, needed.modes)
    cells = [f"{measured.reserved_gib:.1f}", f"{needed.total / GIB:.1f}", f"{computing:.2f}"]
    cells.append(f"{expected.computing:.2f}" if expected else "")
    for gpus in (8, 64):
        time = seconds(replace(job, gpus=gpus, shard_size=job.shards), card, needed.modes, computing)
        cells.append(f"{computing / time.total:.0%}" if time and ranks > 1 else "")
    return f"| {name} | {ranks} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    names = parser.parse_args().cases or CASES
    print(machine())
    print(
        "| Case | ranks | GiB | dry run | s a step | dry run | estimated efficiency on 8 | on 64 |\n" + "|-" * 8 + "|"
    )
    for name in names:
        try:
            print(row(name), flush=True)
        except RuntimeError as error:  # out of memory, say; the other cases still count
            print(f"{name} failed: {str(error)[:200]}", flush=True)


if __name__ == "__main__":
    main()
