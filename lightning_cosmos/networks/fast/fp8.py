"""Which of a model's layers train in FP8."""

import torch
from torch import nn

from lightning_cosmos.errors import require
from lightning_cosmos.kernels import has_triton
from lightning_cosmos.networks.predict.layers import Block
from lightning_cosmos.networks.sources import optional_import

_ALIGNMENT = 16  # of both dimensions of a weight


def use_fp8(model: nn.Module, device: torch.device) -> None:
    """Off a GPU the arithmetic is emulated, which is slow and only good for trying a config."""
    require(
        device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9),
        "FP8 needs a GPU of compute capability 8.9 or more, such as an H100. Leave out --config fp8.",
    )
    if not has_triton(device):
        optional_import("torchao.float8", "fp8")
    stacks = [stack for block in model.modules() if isinstance(block, Block) for stack in block.stacks().items()]
    # The other products are too small to repay their casts.
    layers = [layer for name, layers in stacks if name not in Block.SMALL + Block.ON_TEXT for layer in layers]
    aligned = [layer for layer in layers if layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0]
    require(aligned, "FP8 needs a CosmosDiT whose widths are multiples of 16. Leave out --config fp8.")
    for layer in aligned:
        layer.fp8 = True
