"""The linear layer that adapters and FP8 attach to."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.networks.fast.adapters import AdaptedProduct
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


def fuse_in_float8(up: Matrix, down: Matrix, first: Projection, second: Projection) -> bool:
    """Whether two layers and their activation can run as one, with `in_float8`."""
    both_in_float8 = up.float8 is not None and down.float8 is not None
    return both_in_float8 and not any_wrapped(first, second) and first.lora_A is None and second.lora_A is None


def project(x: Tensor, matrix: Matrix, *layers: Projection) -> Tensor:
    """Several equally wide projections of one input, side by side. `matrix` is their weights."""
    if any_wrapped(*layers):
        return torch.cat([layer(x) for layer in layers], dim=-1)
    if matrix.adapters is not None:
        return _with_stacked_adapters(x, matrix, layers, *matrix.adapters)
    output = matrix.times(x)
    if all(layer.lora_A is None for layer in layers):
        return output
    parts = list(output.chunk(len(layers), dim=-1))
    for index, layer in enumerate(layers):
        if layer.lora_A is not None and layer.lora_B is not None:
            parts[index] = parts[index] + layer.lora_B(layer.lora_A(x) * layer.lora_scale)
    return torch.cat(parts, dim=-1)


def _with_stacked_adapters(x: Tensor, matrix: Matrix, layers: Sequence[Projection], down: Tensor, up: Tensor) -> Tensor:
    ups, blocks, rank, done = iter(up.split(layers[0].out_features)), [], up.shape[1], 0
    for layer in layers:  # along a diagonal, so that one product serves all
        if layer.lora_B is None:
            blocks.append(up.new_zeros(layer.out_features, down.shape[0]))
        else:
            blocks.append(F.pad(next(ups) * layer.lora_scale, (done, down.shape[0] - done - rank)))
            done += rank
    down, up = down.to(x.dtype), torch.cat(blocks).to(x.dtype)
    if matrix.weight.requires_grad or matrix.factors is not None or x.dtype not in (torch.bfloat16, torch.float16):
        return matrix.times(x) + F.linear(F.linear(x, down), up)
    frozen = matrix.float8 or (weight := matrix.weight.to(x.dtype), weight.T, None)
    return AdaptedProduct.apply(x.flatten(0, -2), down, up, *frozen).unflatten(0, x.shape[:-1])
