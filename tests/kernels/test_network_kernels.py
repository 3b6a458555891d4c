"""Each kernel against its twin in float64, forward and backward."""

import pytest
import torch

from lightning_cosmos.kernels.head_norm import normalise_heads, normalise_heads_torch
from lightning_cosmos.kernels.modulation import add_and_modulate, add_and_modulate_torch
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.parallel.blocks import BlockForward

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def random(*shape, dtype=torch.float16):
    return (torch.randn(*shape, device=DEVICE) + 0.3).to(dtype).requires_grad_()


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_matches(fused, twin, inputs, constants=()):
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = fused(*inputs, *constants), twin(*doubles, *constants)
    assert "Fused" in type(actual[0].grad_fn).__name__
    # Laid out as attention's gradients can be, with heads before tokens.
    incoming = [torch.randn_like(output.transpose(1, 2).contiguous()).transpose(1, 2) for output in actual]
    actual += torch.autograd.grad(actual, inputs, incoming)
    expected += torch.autograd.grad(expected, doubles, [gradient.double() for gradient in incoming])
    errors = [error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]
    assert all(value < torch.finfo(inputs[0].dtype).eps for value in errors), errors


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    "shape, dtype",
    [((2, 3, 196, 2048), torch.bfloat16), ((1, 1, 5, 5120), torch.float16), ((9, 9, 11, 36), torch.float16)],
)
def test_modulation(shape, dtype, add):
    torch.manual_seed(0)
    shift, scale, gate = (random(*shape[:2], shape[3], dtype=torch.float32) for _ in range(3))
    inputs = [random(*shape, dtype=dtype), shift, scale, *([random(*shape, dtype=dtype), gate] if add else [])]
    assert_matches(add_and_modulate, add_and_modulate_torch, inputs)


@pytest.mark.parametrize(
    "shape, normalised, rotate, dtype",
    [
        ((2, 100, 3, 16, 128), 2, True, torch.bfloat16),
        ((1, 9, 3, 40, 128), 2, True, torch.float16),
        ((3, 17, 3, 3, 12), 2, True, torch.float16),
        ((2, 16, 2, 16, 128), 1, False, torch.float16),
        ((2, 1, 1, 2, 64), 1, False, torch.float16),
    ],
)
def test_head_norm(shape, normalised, rotate, dtype):
    torch.manual_seed(0)
    inputs = [random(*shape, dtype=dtype), random(normalised, shape[4], dtype=torch.float32)]
    rope = torch.randn(shape[1], 2, shape[4] // 2, device=DEVICE) if rotate else None
    assert_matches(normalise_heads, normalise_heads_torch, inputs, [rope])


@pytest.mark.parametrize("compile, recompute", [(False, False), (True, False), (False, "selective")])
def test_the_fast_network_follows_float64(compile, recompute):
    torch.manual_seed(0)
    net = CosmosDiT(num_attention_heads=2, num_layers=2, text_embed_dim=32, adaln_lora_dim=16).to(DEVICE)
    for parameter in net.parameters():  # AdaLN starts at zero, which would hide its gradients
        parameter.data += 0.02 * torch.randn_like(parameter)
    inputs = [torch.randn(*shape, device=DEVICE) for shape in ((2, 16, 3, 6, 10), (2, 3), (2, 7, 32))]
    exact = net.double()(*(tensor.double() for tensor in inputs))
    expected = [exact.detach(), *torch.autograd.grad(exact.square().sum(), list(net.parameters()))]
    for block in net.float().transformer_blocks:
        block.forward = BlockForward(block, compile, recompute)
    with torch.autocast(DEVICE, torch.bfloat16):
        fast = net(*inputs)
    actual = [fast.detach(), *torch.autograd.grad(fast.float().square().sum(), list(net.parameters()))]
    assert all(error(ours, theirs) < 0.05 for ours, theirs in zip(actual, expected, strict=True))
