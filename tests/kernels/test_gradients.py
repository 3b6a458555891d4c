import math

import pytest
import torch

from lightning_cosmos.kernels.gradients import TorchGradients, group_gradients

TRITON_DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
DEVICES = ["cpu", *TRITON_DEVICES]
KERNELS = {"gradients._measure", "gradients._rescale"}
SIZES = (1, 7, 8191, 8192, 8193, 100_000)


def gradients(device, dtype, magnitude=1.0, poison=False, offset=0):
    generator = torch.Generator().manual_seed(0)
    tensors = [(torch.randn(n + offset, generator=generator) * magnitude).to(device, dtype)[offset:] for n in SIZES]
    tensors.append((torch.randn(2, 3, 4, 5, generator=generator) * magnitude).to(device, dtype).permute(0, 2, 3, 1))
    tensors.append((torch.randn(6, 6, generator=generator) * magnitude).to(device, dtype)[:, ::2])
    if poison:
        tensors[1][3], tensors[4][-1], tensors[5][9000], tensors[7][0, 0] = math.nan, math.inf, -math.inf, math.nan
    return tensors


def finite_parts(tensors):
    return [torch.where(tensor.isfinite(), tensor, 0).double().cpu() for tensor in tensors]


def has_kernels(request):
    return request.node.callspec.params["device"] != "cpu"


CASES = [
    (torch.float32, 1.0, False, 0),
    (torch.float32, 1.0, True, 0),
    (torch.float32, 1.0, True, 1),
    (torch.float32, 1e30, False, 0),
    (torch.float32, 5e37, True, 0),
    (torch.float32, 1e-25, False, 0),
    (torch.bfloat16, 1e30, True, 0),
    (torch.float16, 1e4, True, 0),
    (torch.float64, 1e100, True, 0),
]


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("dtype, magnitude, poison, offset", CASES)
def test_matches_float64(request, device, launched, dtype, magnitude, poison, offset):
    tensors = gradients(device, dtype, magnitude, poison, offset)
    exact = finite_parts(tensors)
    squares = sum(part.square().sum() for part in exact)
    groups = group_gradients(tensors)
    measured, nonfinite = sum(group.measure() for group in groups)
    assert measured.item() == pytest.approx(squares.item(), rel=1e-5, abs=0)
    assert bool(nonfinite > 0) == poison

    scale = (100 / squares.sqrt()).clamp(max=0.5).to(device)
    for group in groups:
        group.rescale(scale, nonfinite)
    for tensor, part in zip(tensors, exact, strict=True):
        tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-7 if dtype == torch.float16 else 0}
        torch.testing.assert_close(tensor.double().cpu(), part * scale.item(), **tolerance)
    assert launched == (KERNELS if has_kernels(request) and dtype != torch.float64 else set())


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_nothing_is_touched_unless_asked(request, device, launched):
    tensors, untouched = gradients(device, torch.float32, poison=True), gradients(device, torch.float32, poison=True)
    for group in group_gradients(tensors):
        group.rescale(*torch.tensor([1.0, 0.0], dtype=torch.float64, device=device))
    torch.testing.assert_close(tensors, untouched, rtol=0, atol=0, equal_nan=True)
    assert launched == ({"gradients._rescale"} if has_kernels(request) else set())


@pytest.mark.parametrize("device", TRITON_DEVICES, indirect=True)
def test_triton_agrees_with_its_reference(device, launched):
    tensors, copies = (gradients(device, torch.float32, poison=True)[:-1] for _ in range(2))
    (kernel,), reference = group_gradients(tensors), TorchGradients(copies)
    assert type(kernel).__name__ == "TritonGradients"
    torch.testing.assert_close(kernel.measure()[0], reference.measure()[0], rtol=1e-6, atol=0)
    scale, clean = torch.tensor([0.37, 1.0], dtype=torch.float64, device=device)
    kernel.rescale(scale, clean)
    reference.rescale(scale, clean)
    torch.testing.assert_close(tensors, copies)
    assert launched == KERNELS
