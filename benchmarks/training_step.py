"""`cosmos fit` and diffusers side by side on one GPU.

python -m benchmarks.training_step [CASE ...]
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.timing import in_own_process, machine
from benchmarks.workloads import (
    LONG_CLIP,
    LONG_CLIP_2_5,
    LONG_CLIP_14B,
    LONG_CLIP_FULL,
    POLICY,
    REFERENCE,
    SHORT_CAPTIONS,
    Result,
    time_fit,
)


def _peer_process(*args: Any, encodes: bool = False, **kwargs: Any) -> Result:
    from benchmarks.peer import time_peer, write_random_vae

    with tempfile.TemporaryDirectory() as vae:
        if encodes:
            write_random_vae(vae)
        return time_peer(*args, vae=vae if encodes else None, **kwargs)


def peer(*args: Any, **kwargs: Any) -> Result:
    return in_own_process(_peer_process, *args, **kwargs)


FP8 = {"model.fp8": True}
BATCH_OF_8 = {"data.batch_size": 8, "trainer.accumulate_grad_batches": 4}
GRAPHS = {"model.cuda_graphs": True}
SMALL_CARD = {"gib": 21.5}  # what torch has of a 24 GB card

# Each case, and the peer that it is compared with.
CASES: dict[str, tuple[Callable[[], Result], str | None]] = {
    "eager-diffusers": (lambda: peer(REFERENCE, 3, 10, compile=False, steps=2), None),
    "diffusers": (lambda: peer(REFERENCE, 5, 6, compile=True), None),
    "reference": (lambda: time_fit(REFERENCE, {}), "diffusers"),
    "fp8": (lambda: time_fit(REFERENCE, FP8), "diffusers"),
    "fp8-batch-8": (lambda: time_fit(REFERENCE, FP8 | BATCH_OF_8), "diffusers"),
    "ddp": (lambda: time_fit(REFERENCE, {"config": "ddp", "trainer.devices": 1}), "diffusers"),
    "short-captions": (lambda: time_fit(SHORT_CAPTIONS, {}), "diffusers"),
    "policy-diffusers": (lambda: peer(REFERENCE, 4, 8, compile=True, encodes=True, steps=2), None),
    "policy": (lambda: time_fit(POLICY, {}, window=2), "policy-diffusers"),
    "policy-graphs": (lambda: time_fit(POLICY, GRAPHS, window=2), "policy-diffusers"),
    "policy-fp8": (lambda: time_fit(POLICY, FP8 | GRAPHS, window=2), "policy-diffusers"),
    "long-diffusers": (lambda: peer(LONG_CLIP, 1, 1, compile=True, checkpointing=True, lora=True), None),
    "long": (lambda: time_fit(LONG_CLIP, {}, window=2, windows=2), "long-diffusers"),
    "long-24-gb": (lambda: time_fit(LONG_CLIP, SMALL_CARD, window=2, windows=2), "long-diffusers"),
    "long-full": (lambda: time_fit(LONG_CLIP_FULL, {}, window=2, windows=2), None),
    "long-fp8": (lambda: time_fit(LONG_CLIP, FP8, window=2, windows=2), "long-diffusers"),
    "long-2.5": (lambda: time_fit(LONG_CLIP_2_5, {}, window=2, windows=1), None),
    "long-14b-4-blocks": (lambda: time_fit(LONG_CLIP_14B, {}, window=2, windows=1), None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    results = {}
    for name in parser.parse_args().cases or CASES:
        try:
            results[name] = CASES[name][0]()
        except RuntimeError as error:  # out of memory, say; the other cases still count
            print(f"{name} failed: {str(error)[:200]}")
        else:
            print(name, results[name], file=sys.stderr)
    print(machine())
    print("| Case | samples/s | x peer | x eager | GiB active | reserved | MFU | data wait | first step, s |")
    print("|-" * 9 + "|")
    for name, result in results.items():
        compiled = CASES[name][1]
        rivals = (results.get(compiled or ""), results.get(f"eager-{compiled}"))
        ratio = " | ".join(f"{result.samples_per_sec / rival.samples_per_sec:.3f}" if rival else "" for rival in rivals)
        figures = f"{result.active_gib:.1f} | {result.reserved_gib:.1f} | {result.mfu:.1%} | {result.data_share:.2%}"
        figures += f" | {result.first_step_seconds:.0f}"
        print(f"| {name} | {result.samples_per_sec:.4g} | {ratio} | {figures} |".replace("nan%", "").replace("nan", ""))


if __name__ == "__main__":
    main()
