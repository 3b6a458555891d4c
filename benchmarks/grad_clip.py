"""GradClip on the gradients of the 2B model, beside the recipe of the original trainer.

python -m benchmarks.grad_clip
"""

import statistics
import time
from collections.abc import Callable

import torch

from lightning_cosmos.callbacks import GradClip
from lightning_cosmos.networks import CosmosDiT


def milliseconds(function: Callable[[], object], prepare: Callable[[], object]) -> float:
    """Wall time from an idle GPU until it is idle again, so the host's share counts too."""
    times = []
    for _ in range(25):
        prepare()
        torch.cuda.synchronize()
        began = time.perf_counter()
        function()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[5:])


def main() -> None:
    device = torch.device("cuda", 0)
    parameters = list(CosmosDiT(meta_init=True).to_empty(device=device).parameters())
    optimizer = torch.optim.SGD(parameters)

    def fresh_gradients() -> None:
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)

    def original() -> None:
        for parameter in parameters:
            parameter.grad.nan_to_num_(0.0, 0.0, 0.0)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)

    loose, tight = GradClip(1e9), GradClip(1.0)
    results = {
        "nan_to_num, then clip_grad_norm_": milliseconds(original, fresh_gradients),
        "GradClip, nothing to change": milliseconds(lambda: loose.clip(optimizer, device), fresh_gradients),
        "GradClip, scaling": milliseconds(lambda: tight.clip(optimizer, device), fresh_gradients),
    }
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    print(f"{torch.cuda.get_device_name()}, {len(parameters)} tensors; norm after clipping {norm:.5f}")
    for name, value in results.items():
        print(f"{name:34}{value:7.2f} ms{value / next(iter(results.values())):7.2f} x")


if __name__ == "__main__":
    main()
