"""Cosmos 3 at full size with random weights: `cosmos fit` beside diffusers, and on smaller cards.

python -m benchmarks.cosmos3 [CASE ...]

Captions have 1,024 tokens. The `live` cases write Edge's two towers to a temporary folder, which takes 7 GB.
"""

import argparse
import atexit
import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.timing import HAS_GPU, in_own_process, machine
from benchmarks.workloads import WHOLE_TEXT, Result, Workload, time_fit
from lightning_cosmos.networks import Cosmos3DiT
from lightning_cosmos.networks.cosmos3.releases import COSMOS3_RELEASES

TEXT_TOKENS = 1024 if HAS_GPU else 16
# Frames, height and width, and the samples of a micro-batch and of a step
SMALL = ((93, 256, 256), 8, 32) if HAS_GPU else ((9, 32, 32), 2, 4)
LARGE = ((121, 480, 832), 1, 8) if HAS_GPU else ((9, 48, 80), 1, 2)
TINY = {} if HAS_GPU else {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
EDGE, NANO = (release.architecture | TINY for release in COSMOS3_RELEASES.values())
LORA = {"model.lora.rank": 16, "model.lora.alpha": 32, "ema": None}
CARD_16, CARD_24 = {"gib": 14.5}, {"gib": 21.5}  # what torch has of such a card


def latent_shape(frames: int, height: int, width: int) -> tuple[int, int, int, int]:
    return 48, 1 + (frames - 1) // 4, height // 16, width // 16


def ours(case: tuple, options: dict[str, Any], *, nano: bool = False, live: bool = False) -> Result:
    """From cached latents, with the text cached too or through the tower."""
    (size, batch, samples), architecture = case, NANO if nano else EDGE
    settings = dict(zip(("data.num_frames", "data.height", "data.width"), size, strict=True)) | WHOLE_TEXT
    settings |= {"data.batch_size": batch, "trainer.accumulate_grad_batches": samples // batch}
    settings |= {"validation": None, "preview": None, "data.num_workers": 2 if live else 12}
    text = (TEXT_TOKENS, Cosmos3DiT(**architecture, meta_init=True).text_width)
    if live:
        settings |= {"model.pretrained": _edge_folder(), "model.text_encoder.max_length": TEXT_TOKENS}
        settings, text = settings | {"data.live_text": True}, (1, 1)
    else:
        net = {"class_path": "lightning_cosmos.networks.Cosmos3DiT", "init_args": architecture | {"meta_init": True}}
        settings |= {"model.pretrained": None, "model.net": net}
    config = "cosmos3_nano_lora" if nano else "cosmos3_edge"
    workload = Workload(config, latent_shape(*size), settings, text, caption="x" * TEXT_TOKENS)
    # The loader gets 24 micro-batches ahead while the blocks compile, which would hide a slow cache from a short run.
    window = 8 if case is not LARGE and HAS_GPU and not live else 2
    return time_fit(workload, options, window, windows=3 if HAS_GPU else 1)


@functools.cache
def _edge_folder() -> str:
    """Written once for all cases, and removed at exit."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    in_own_process(_write_edge, folder.name)
    return folder.name


def _write_edge(folder: str) -> None:
    from benchmarks.cosmos3_peer import write_random_folder

    write_random_folder(EDGE, folder)


def _peer_process(case: tuple, **options: Any) -> Result:
    from benchmarks.cosmos3_peer import time_peer

    return time_peer(EDGE, latent_shape(*case[0]), TEXT_TOKENS, case[2], **options)


def peer(case: tuple, **options: Any) -> Result:
    return in_own_process(_peer_process, case, **options)


FP8, NO_GRAPHS, ONE_CLIP = {"model.fp8": True}, {"model.cuda_graphs": False}, (SMALL[0], 1, 4)
# A case is compared with the fastest of the diffusers cases whose name begins as its own does.
CASES: dict[str, Callable[[], Result]] = {
    "256-diffusers": lambda: peer(SMALL),
    "256-diffusers-graphs": lambda: peer(SMALL, graphs=True),
    "256-live": lambda: ours(SMALL, {}, live=True),
    "256-live-fp8": lambda: ours(SMALL, FP8, live=True),
    "256-cached": lambda: ours(SMALL, {}),
    "256-cached-fp8": lambda: ours(SMALL, FP8),
    "480-diffusers": lambda: peer(LARGE),
    "480-diffusers-recomputed": lambda: peer(LARGE, checkpointing=True),
    "480-live": lambda: ours(LARGE, {}, live=True),
    "480-live-fp8": lambda: ours(LARGE, FP8, live=True),
    "480-cached": lambda: ours(LARGE, {}),
    "480-cached-fp8": lambda: ours(LARGE, FP8),
    "edge-lora-16-gb": lambda: ours(ONE_CLIP, LORA | CARD_16),
    "edge-lora-no-graphs": lambda: ours(ONE_CLIP, LORA | CARD_16 | NO_GRAPHS),
    "nano-lora": lambda: ours(ONE_CLIP, {}, nano=True),
    "nano-lora-24-gb": lambda: ours(ONE_CLIP, CARD_24, nano=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    results, names = {}, parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; --help lists them")
    for name in names:
        try:
            results[name] = CASES[name]()
        except Exception as error:  # out of memory, say; the other cases still count
            print(f"{name} failed: {type(error).__name__}: {str(error)[:600]}", flush=True)
        else:
            print(name, results[name], file=sys.stderr)
    print(machine())
    print("| Case | samples/s | x diffusers | GiB active | reserved | MFU | data wait |")
    print("|-" * 7 + "|")
    for name, result in results.items():
        rivals = [each.samples_per_sec for key, each in results.items() if key.startswith(f"{name[:3]}-diffusers")]
        ratio = f"{result.samples_per_sec / max(rivals):.2f}" if rivals else ""
        figures = f"{result.active_gib:.1f} | {result.reserved_gib:.1f} | {result.mfu:.1%} | {result.data_share:.2%}"
        print(f"| {name} | {result.samples_per_sec:.4g} | {ratio} | {figures} |".replace("nan%", ""))


if __name__ == "__main__":
    main()
