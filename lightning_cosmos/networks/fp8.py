"""FP8 matrix products in training, through torchao. Weights and their gradients keep their precision."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.errors import require
from lightning_cosmos.networks.lora import Projection
from lightning_cosmos.networks.sources import optional_import

_ALIGNMENT = 16  # of every dimension of an FP8 product


class Float8Product:
    """`F.linear` with both sides scaled and cast per tensor, forward and backward."""

    def __init__(self, emulate: bool) -> None:
        float8 = optional_import("torchao.float8", "fp8")
        linear = optional_import("torchao.float8.float8_linear", "fp8")
        self.function = linear.matmul_with_hp_or_float8_args
        self.config = float8.Float8LinearConfig(emulate=emulate)
        self.mm_config = linear.Float8Linear(1, 1, config=self.config, device="meta").linear_mm_config

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows = x.flatten(0, -2)
        count = rows.shape[0]
        if count % _ALIGNMENT:  # zero rows change neither the scales nor the weight's gradient
            rows = F.pad(rows, (0, 0, 0, -count % _ALIGNMENT))
        output = self.function.apply(rows, weight.t(), self.mm_config, self.config)
        return output[:count].unflatten(0, x.shape[:-1])


def use_fp8(model: nn.Module, device: torch.device) -> None:
    """Off a GPU the arithmetic is emulated, which is slow and only good for trying a config."""
    require(
        device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9),
        "FP8 needs a GPU of compute capability 8.9 or more, such as an H100. Leave out --config fp8.",
    )
    layers = [layer for layer in model.modules() if isinstance(layer, Projection)]
    aligned = [layer for layer in layers if layer.in_features % _ALIGNMENT == layer.out_features % _ALIGNMENT == 0]
    require(aligned, "FP8 needs a CosmosDiT whose widths are multiples of 16. Leave out --config fp8.")
    product = Float8Product(emulate=device.type != "cuda")
    for layer in aligned:
        layer.training_product = product
