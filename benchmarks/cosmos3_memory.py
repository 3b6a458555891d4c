"""The least memory that a step of Cosmos 3 takes at full size, counted on tensors that hold no data. It needs no GPU.

python -m benchmarks.cosmos3_memory

It counts one clip with 1,024 tokens of cached text, in mixed precision, with every block recomputed and none compiled.
A GPU's context, its kernels' workspaces and the allocator's fragments come on top.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.cosmos3 import latent_shape
from lightning_cosmos.networks import Cosmos3DiT, LoRA
from lightning_cosmos.networks.cosmos3.releases import COSMOS3_RELEASES
from lightning_cosmos.networks.fast.path import FastPath
from lightning_cosmos.networks.fast.working_weights import WorkingWeights
from tests.memory import Allocations

CPU = torch.device("cpu")
CASES = [("edge", True, (93, 256, 256)), ("nano", True, (93, 256, 256)), ("edge", False, (93, 256, 256))]
CASES += [("edge", False, (121, 480, 832))]


def peak_gib(model: str, lora: bool, size: tuple[int, int, int]) -> float:
    net = Cosmos3DiT(**COSMOS3_RELEASES[f"nvidia/cosmos3-{model}"].architecture, meta_init=True)
    if lora:
        LoRA(rank=16).attach(net)
    path = FastPath(compile=False, recompute=True, fp8=False, graphs=False)
    path.prepare(net, net.layers, CPU)
    path.round_frozen(net, "bf16-mixed")
    with FakeTensorMode(), Allocations() as memory:
        for layer in net.modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                empty = torch.empty(weight.shape, dtype=weight.dtype)
                setattr(layer, name, torch.nn.Parameter(empty, weight.requires_grad))
        trained = [weight for weight in net.parameters() if weight.requires_grad]
        kept = [torch.empty_like(weight) for weight in trained * (2 if lora else 3)]  # AdamW's two, and the EMA
        x, net.block_runner = torch.empty(1, *latent_shape(*size)), WorkingWeights()
        for _ in range(2):  # the second micro-batch finds the gradients there
            cached = torch.empty(1, 1024, net.text_width, dtype=torch.bfloat16)
            with torch.autocast("cpu", torch.bfloat16):
                velocity = net(x, torch.ones(1), cached.clone())  # as text dropout copies it
            (velocity - x).square().mean().backward()
        del kept
    return memory.peak / 2**30


def main() -> None:
    for model, lora, size in CASES:
        name = f"{model}, {'LoRA' if lora else 'in full'}, {'x'.join(map(str, size))}"
        print(f"{name}: {peak_gib(model, lora, size):.1f} GiB")


if __name__ == "__main__":
    main()
