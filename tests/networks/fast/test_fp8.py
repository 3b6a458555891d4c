"""FP8 layers against torchao's and float64. On a CPU the arithmetic is emulated."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_cosmos.networks.fast.adapters import AdaptedProduct
from lightning_cosmos.networks.fast.float8_layers import cast_weight
from lightning_cosmos.networks.fast.matrices import Matrix, in_float8

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def ours(x, *weights, **options):
    return in_float8(x, *(Matrix(weight, cast_weight(weight)) for weight in weights), **options)


def errors(actual, expected, inputs):
    incoming = torch.randn_like(actual)
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    pairs = zip(*([y, *torch.autograd.grad(y, trained, incoming.to(y.dtype))] for y in (actual, expected)), strict=True)
    return [((a.double() - b.double()).norm() / b.double().norm()).item() for a, b in pairs]


@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_computes_what_torchaos_does(device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    theirs = nn.Linear(64, 96, bias=False, device=device, dtype=torch.bfloat16)
    theirs = convert_to_float8_training(theirs, config=Float8LinearConfig(emulate=device == "cpu"))
    x = torch.randn(2, 80, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert all(error < 0.01 for error in errors(ours(x, theirs.weight), theirs(x), [x, theirs.weight]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("layers, activation", [(1, "none"), (2, "gelu"), (2, "relu2")])
@pytest.mark.parametrize("tokens", [7, 128])
def test_layers_follow_float64_for_any_number_of_tokens(tokens, layers, activation, frozen, device):
    torch.manual_seed(0)
    inputs = [torch.randn(3, tokens, 32, device=device, dtype=torch.bfloat16)]
    inputs += [torch.randn(*shape, device=device) / 6 for shape in [(48, 32), (16, 48)][:layers]]
    for index, tensor in enumerate(inputs):
        tensor.requires_grad_(index != frozen)
    exact = inputs[0].double() @ inputs[1].double().T
    if layers == 2:
        exact = (F.gelu(exact) if activation == "gelu" else F.relu(exact) ** 2) @ inputs[2].double().T
    limit = 0.1 if layers == 1 else 0.12  # rounded to 8 bits, once or twice, and no worse
    assert all(0.01 < error < limit for error in errors(ours(*inputs, activation=activation), exact, inputs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fp8, limit", [(False, 0.01), (True, 0.1)])
def test_a_frozen_matrix_with_adapters_follows_float64(fp8, limit, device):
    torch.manual_seed(0)
    shapes = [(37, 32), (4, 32), (48, 4), (48, 32)]
    x, down, up, weight = (torch.randn(shape, device=device, dtype=torch.bfloat16) / 2 for shape in shapes)
    inputs = [tensor.requires_grad_() for tensor in (x, down, up)]
    fast = AdaptedProduct.apply(x, down, up, *(cast_weight(weight) if fp8 else (weight, weight.T, None)))
    exact = x.double() @ (weight.double() + up.double() @ down.double()).T
    assert all(error < limit for error in errors(fast, exact, inputs))
