"""Timing calls on a GPU. Without one, a benchmark runs on tiny models, which only checks that it works."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
ARCHITECTURE = {} if HAS_GPU else {"num_attention_heads": 8, "attention_head_dim": 16, "num_layers": 2}


class Timing(NamedTuple):
    ms: float
    gib: float
    first_seconds: float


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def timed(call: Callable[[], Any], repeats: int = 5, warm_up: int = 2) -> Timing:
    """The median call after warm-up, and the most memory that torch reserved for any."""
    if HAS_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    times = [seconds(call) for _ in range(warm_up + repeats)]
    return Timing(1000 * statistics.median(times[warm_up:]), peak_gib()[1], times[0])


def peak_gib() -> tuple[float, float]:
    """Allocated and reserved."""
    return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


def in_own_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Which gives its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()


def machine() -> str:
    return f"{torch.cuda.get_device_name() if HAS_GPU else 'No GPU: tiny models'}, torch {torch.__version__}"
