"""The linear layer that adapters and FP8 attach to."""

import torch
from torch import Tensor, nn

from lightning_cosmos.networks.fast.matrices import Matrix, matrix_of


class Projection(nn.Linear):
    """A linear layer without bias that `LoRA` can adapt, and that can run in FP8."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.lora_A: nn.Linear | None = None
        self.lora_B: nn.Linear | None = None
        self.lora_scale = 1.0
        self.fp8 = False  # in training

    def forward(self, x: Tensor) -> Tensor:
        return project(x, matrix_of([self]), self)


def any_wrapped(*layers: nn.Module) -> bool:
    """By peft, say. Such a layer computes more than its weight does, so it has to be called."""
    return not all(isinstance(layer, nn.Linear) for layer in layers)


def project(x: Tensor, matrix: Matrix, *layers: Projection) -> Tensor:
    """Several equally wide projections of one input, side by side. `matrix` is their weights."""
    if any_wrapped(*layers):
        return torch.cat([layer(x) for layer in layers], dim=-1)
    output = matrix.times(x)
    if all(layer.lora_A is None for layer in layers):
        return output
    parts = list(output.chunk(len(layers), dim=-1))
    for index, layer in enumerate(layers):
        if layer.lora_A is not None and layer.lora_B is not None:
            parts[index] = parts[index] + layer.lora_B(layer.lora_A(x) * layer.lora_scale)
    return torch.cat(parts, dim=-1)
