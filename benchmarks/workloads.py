"""The workloads, and timing the real `cosmos fit` on them."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.timing import ARCHITECTURE, HAS_GPU
from lightning_cosmos import build
from lightning_cosmos.data.episodes.task_embeddings import write_task_embeddings
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.loggers import load_metrics


class Workload(NamedTuple):
    config: str
    latents: tuple[int, int, int, int]
    options: dict[str, Any]
    text: tuple[int, int] = (512, 1024)  # a caption's tokens, which the loader pads to 512, and their width
    caption: str = "clip"


def _random_base(**architecture: int) -> dict[str, Any]:
    net = {
        "class_path": "lightning_cosmos.networks.CosmosDiT",
        "init_args": {"meta_init": True, **architecture | ARCHITECTURE},
    }
    return {"model.pretrained": None, "model.net": net}


# A dropped caption is all padding, which we skip and the peer does not.
WHOLE_TEXT = {"model.conditioning.text_dropout": 0.0}
POLICY_PIXELS = (3, 33, 224, 224) if HAS_GPU else (3, 33, 32, 32)
REFERENCE = Workload("predict2_2b", (16, 9, 28, 28) if HAS_GPU else (16, 9, 4, 4), WHOLE_TEXT | _random_base())
SHORT_CAPTIONS = Workload("predict2_2b", REFERENCE.latents, _random_base(), (100, 1024))
LONG_CLIP = Workload("predict2_2b_lora", (16, 24, 54, 96) if HAS_GPU else (16, 24, 4, 4), WHOLE_TEXT | _random_base())
LONG_CLIP_FULL = LONG_CLIP._replace(config="predict2_2b_full")
LONG_CLIP_2_5 = Workload(
    "predict2_5_2b_lora", LONG_CLIP.latents, WHOLE_TEXT | _random_base(crossattn_proj_in_channels=100352), (512, 100352)
)
# Four of its 36 blocks are about the share of weights that each of eight GPUs holds.
LONG_CLIP_14B = Workload(
    "predict2_14b_fsdp", LONG_CLIP.latents, WHOLE_TEXT | _random_base(num_attention_heads=40, num_layers=4)
)
_720P = (16, 24, 88, 160) if HAS_GPU else (16, 24, 4, 4)
_14B = _random_base(num_attention_heads=40, num_layers=36)
FULL_SIZE_2B = Workload("predict2_2b_720p", _720P, WHOLE_TEXT | _random_base())
FULL_SIZE_14B = Workload("predict2_14b_720p", _720P, WHOLE_TEXT | _14B)
# Its instruction is as short as LIBERO's are.
POLICY = Workload(
    "policy_2b_libero", REFERENCE.latents, _random_base() | {"trainer.accumulate_grad_batches": 5}, (16, 1024)
)
_WITHOUT_GPU = {"trainer.accelerator": "cpu", "model.compile": False, "data.num_workers": 0}
_LIMITED = (
    "import torch; torch.cuda.set_per_process_memory_fraction({} * 2**30 / torch.cuda.mem_get_info()[1]); "
    "from lightning_cosmos.cli.main import main; main()"
)


class Result(NamedTuple):
    samples_per_sec: float
    active_gib: float  # leaves out what CUDA graphs hold
    reserved_gib: float
    first_step_seconds: float = float("nan")
    mfu: float = float("nan")
    data_share: float = float("nan")


def write_random_cache(workload: Workload, folder: str, clips: int = 8) -> None:
    """A real cache of random values."""
    _, model, data = build(workload.config, {**workload.options, "data.cache": folder, "trainer.accelerator": "cpu"})
    cache = data.latent_cache(model)
    kind = ("video", *data.clip_size, 16.0)
    entries = [Entry(f"{n}.mp4", *kind, f"{workload.caption} {n}", None, f"{n:x}", "") for n in range(clips)]
    for entry in entries:
        cache.write(cache.latent_name(entry, 0), torch.randn(workload.latents))
        cache.write(cache.text_name(entry), torch.randn(workload.text, dtype=torch.bfloat16))
    cache.write_manifest(entries)


def write_random_episodes(folder: str) -> dict[str, Any]:
    """The options for a policy that trains from videos, as LeRobot stores them, with a random VAE."""
    from benchmarks.episode_loader import write_dataset
    from benchmarks.peer import write_random_vae

    write_random_vae(f"{folder}/vae")
    write_task_embeddings({"pan": torch.randn(POLICY.text, dtype=torch.bfloat16)}, 512, f"{folder}/t5.pkl")
    options = {"data.root": write_dataset(Path(folder, "episodes"), 100 if HAS_GPU else 4, 256, 256)}
    options |= {"data.height": POLICY_PIXELS[2], "data.width": POLICY_PIXELS[3]}
    return options | {"model.tokenizer.source": f"{folder}/vae", "model.task_embeddings": f"{folder}/t5.pkl"}


def fit_command(workload: Workload, folder: str, options: Mapping[str, Any]) -> list[str]:
    """Writes its data too. `gib` is an option of ours, which limits the GPU's memory; `ranks` mimes so many."""
    if workload is POLICY:
        data = write_random_episodes(folder)
    else:
        write_random_cache(workload, f"{folder}/cache")
        data = {"data.cache": f"{folder}/cache"}
    settings = {"validation.on_start": False, "preview": None}
    settings |= {**workload.options, **data, "trainer.default_root_dir": f"{folder}/run", **options}
    settings |= {} if HAS_GPU else _WITHOUT_GPU
    gib = settings.pop("gib", None)
    start = ["-c", _LIMITED.format(gib)] if gib and HAS_GPU else ["-m", "lightning_cosmos"]
    if ranks := settings.pop("ranks", None):
        start = ["-m", "benchmarks.lone_rank", str(ranks)]
        settings |= {"trainer.devices": 1, "trainer.num_nodes": ranks}
    return [sys.executable, *start, "fit", *as_flags(workload, settings)]


def as_flags(workload: Workload, settings: Mapping[str, Any]) -> list[str]:
    flags = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in settings.items()]
    return [f"--config={workload.config}", *flags]


def time_fit(workload: Workload, options: Mapping[str, Any], window: int = 3, windows: int = 3) -> Result:
    """Medians over logging windows, after two steps of warm-up. The run is then killed."""
    with tempfile.TemporaryDirectory() as folder:
        logging = {"trainer.log_every_n_steps": window, "iter_speed.hit_thres": 2}
        # The checkpointer locks its host memory during the first steps, which would slow a run this short.
        command = fit_command(workload, folder, {**logging, "checkpoint": None, **options})
        began, first_step, rows = time.monotonic(), float("nan"), []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    print(line, end="", file=sys.stderr)
                    if line.startswith("Iteration 1: "):
                        first_step = time.monotonic() - began
                    if "per iteration" in line and int(line.split()[1].rstrip(":")) >= window * (windows + 1):
                        time.sleep(0.3)  # for the rest of the row
                        rows = [row for row in load_metrics(f"{folder}/run") if "timer/forward" in row][-windows:]
                        break
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    if not rows:
        raise RuntimeError(f"{' '.join(command)} ended early")

    def median(key: str) -> float:
        return statistics.median(row.get(key, float("nan")) for row in rows)

    return Result(
        median("throughput/samples_per_sec"),
        max(row.get("memory/max_active_gib", 0) for row in rows),
        max(row.get("memory/max_reserved_gib", 0) for row in rows),
        first_step,
        median("throughput/mfu"),
        median("timer/dataloader_train") / median("timer/iter_speed"),
    )
