"""Each kernel against its reference in float64, forward and backward: interpreted, and compiled on a GPU."""

import copy

import pytest
import torch

from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.accumulate import accumulate
from lightning_cosmos.kernels.channel_norm import Sum, add_and_activate
from lightning_cosmos.kernels.cross_attention import attend_to_text, attend_to_text_torch
from lightning_cosmos.kernels.dispatch import is_hopper
from lightning_cosmos.kernels.head_norm import normalise_heads, normalise_heads_torch
from lightning_cosmos.kernels.modulation import add_and_modulate, add_and_modulate_torch
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from lightning_cosmos.networks.fast.path import FastPath
from lightning_cosmos.networks.fast.working_weights import WorkingWeights

DEVICE = "cuda"
CASTS = {"float8._peaks", "float8._cast"}


def cases(names, interpreter, cuda):
    rows = [("interpreter", *case) for case in interpreter]
    rows += [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cuda]
    return pytest.mark.parametrize(f"device, {names}", rows, indirect=["device"])


def random(*shape, dtype, device):
    return (torch.randn(*shape, device=device) + 0.3).to(dtype).requires_grad_()


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_matches(fused, reference, inputs, constants=()):
    doubles = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual, expected = fused(*inputs, *constants), reference(*doubles, *constants)
    assert "Fused" in type(actual[0].grad_fn).__name__
    # Laid out as attention's gradients can be, with heads before tokens.
    incoming = [torch.randn_like(output.transpose(1, 2).contiguous()).transpose(1, 2) for output in actual]
    actual += torch.autograd.grad(actual, inputs, incoming)
    expected += torch.autograd.grad(expected, doubles, [gradient.double() for gradient in incoming])
    errors = [error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]
    assert all(value < torch.finfo(inputs[0].dtype).eps for value in errors), errors


@pytest.mark.parametrize("gate_is", ["absent", "trained", "frozen"])
@cases(
    "shape, dtype",
    interpreter=[
        ((2, 2, 5, 64), torch.bfloat16),
        ((1, 1, 1, 5120), torch.float16),
        ((2, 3, 47, 36), torch.float16),  # backward programs get two tokens, one or none
    ],
    cuda=[((2, 3, 196, 2048), torch.bfloat16), ((1, 1, 5, 5120), torch.float16), ((9, 9, 11, 36), torch.float16)],
)
def test_modulation(device, launched, shape, dtype, gate_is):
    torch.manual_seed(0)
    shift, scale, gate = (random(*shape[:2], shape[3], dtype=torch.float32, device=device) for _ in range(3))
    inputs = [random(*shape, dtype=dtype, device=device), shift, scale]
    if gate_is != "absent":
        inputs += [random(*shape, dtype=dtype, device=device), gate]
    constants = [inputs.pop().detach()] if gate_is == "frozen" else []
    assert_matches(add_and_modulate, add_and_modulate_torch, inputs, constants)
    assert launched == {"modulation._forward", "modulation._backward"}


@cases("rows", interpreter=[(1,), (300,)], cuda=[(1,), (30_000,)])
def test_accumulate(device, launched, rows):
    totals = torch.randn(3, rows, 7, device=device)
    term, expected = torch.randn_like(totals[1]).bfloat16(), totals.clone()
    expected[1] += term
    accumulate(totals[1], term)
    assert torch.equal(totals, expected) and launched == {"accumulate._add"}


@cases(
    "shape, normalised, rotate, dtype",
    interpreter=[
        ((2, 4, 3, 4, 128), 2, True, torch.bfloat16),
        ((2, 9, 3, 3, 12), 2, True, torch.float16),
        ((2, 5, 2, 5, 128), 1, False, torch.float16),
        ((2, 1, 1, 2, 64), 1, False, torch.float16),
    ],
    cuda=[
        ((2, 100, 3, 16, 128), 2, True, torch.bfloat16),
        ((1, 9, 3, 40, 128), 2, True, torch.float16),
        ((3, 17, 3, 3, 12), 2, True, torch.float16),
        ((2, 16, 2, 16, 128), 1, False, torch.float16),
        ((2, 1, 1, 2, 64), 1, False, torch.float16),
    ],
)
def test_head_norm(device, launched, shape, normalised, rotate, dtype):
    torch.manual_seed(0)
    packed = random(*shape, dtype=dtype, device=device)
    weights = random(normalised, shape[4], dtype=torch.float32, device=device)
    rope = torch.randn(shape[1], 2, shape[4] // 2, device=device) if rotate else None
    assert_matches(normalise_heads, normalise_heads_torch, [packed, weights], [rope])
    assert launched == {"head_norm._forward", "head_norm._backward"}


@cases(
    "queries, keys, lengths, dtype",
    interpreter=[  # which cannot multiply bfloat16 matrices
        ((1, 64, 2, 128), 128, [128], torch.float16),
        ((4, 70, 2, 64), 200, [200, 70, 64, 0], torch.float16),
        ((2, 2050, 1, 64), 70, [66, 30], torch.float16),  # the queries are split, unevenly
        ((1, 1, 3, 64), 7, [5], torch.float16),
    ],
    cuda=[
        ((2, 300, 4, 128), 512, [512, 512], torch.bfloat16),
        ((4, 150, 2, 128), 200, [200, 70, 64, 0], torch.float16),
        ((1, 4200, 2, 128), 512, [130], torch.float16),  # the queries are split
        ((1, 1, 3, 64), 7, [5], torch.float16),
    ],
)
def test_cross_attention(device, launched, queries, keys, lengths, dtype):
    if device == "cuda" and not is_hopper(torch.device(device)):
        pytest.skip("other GPUs run the reference")
    torch.manual_seed(0)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    real = (torch.arange(keys, device=device) < lengths[:, None])[:, :, None, None, None]

    def padded(attention):
        return lambda q, packed: (attention(q, *(packed * real).unbind(2), lengths),)

    inputs = [random(*shape, dtype=dtype, device=device) for shape in (queries, (queries[0], keys, 2, *queries[2:]))]
    assert_matches(padded(attend_to_text), padded(attend_to_text_torch), inputs)
    assert launched == {f"cross_attention.{name}" for name in ("_forward", "_query_backward", "_key_backward")}


float8_cases = cases(
    "shape, columns, source",
    interpreter=[((131, 144), 256, torch.bfloat16), ((48, 80), 48, torch.float32), ((7, 16), 0, torch.float16)],
    cuda=[((3000, 2048), 3072, torch.bfloat16), ((48, 80), 48, torch.float32), ((7, 16), 0, torch.float16)],
)


def assert_same_cast(ours, reference, columns):
    torch.testing.assert_close(ours.unit, reference.unit)
    assert error(ours.by_rows, reference.by_rows.double()) < 0.01  # a few values round to the other neighbour
    transposed = torch.nn.functional.pad(ours.by_rows.float().T, (0, columns - len(ours.by_rows)))
    assert torch.equal(ours.by_columns.float(), transposed)


@pytest.mark.parametrize(
    "dtype, activation", [(float8.GRADIENTS, "none"), *((float8.VALUES, a) for a in ("none", "gelu", "relu2"))]
)
@float8_cases
def test_float8_cast(device, launched, shape, columns, source, dtype, activation):
    torch.manual_seed(0)
    x = random(*shape, dtype=source, device=device).detach() - 1  # its peak is a negative value
    assert_same_cast(*(cast(x, dtype, columns, activation) for cast in (float8.cast, float8.cast_torch)), columns)
    assert launched == CASTS


@pytest.mark.parametrize("activation", ["gelu", "relu2"])
@float8_cases
def test_float8_cast_through_an_activation(device, launched, shape, columns, source, activation):
    torch.manual_seed(0)
    d_out, x = (random(*shape, dtype=source, device=device).detach() for _ in range(2))
    d_out[0, 0], x[0, 0] = -9, 9  # both peaks in one place reach the gradient's bound
    arguments = (d_out, x, float8.cast(x, float8.VALUES, 0, activation).unit, columns, activation)
    launched.clear()
    (ours, again), (reference, expected) = float8.cast_backward(*arguments), float8.cast_backward_torch(*arguments)
    assert_same_cast(ours, reference, columns)
    assert again.shape == expected.shape and (not columns or error(again, expected.double()) < 0.01)
    assert ours.by_rows.float()[0, 0].item() * ours.unit.item() == pytest.approx(
        {"gelu": -9, "relu2": -162}[activation], rel=0.1
    )
    assert launched == CASTS


@pytest.mark.parametrize("activation", ["none", "relu2"])
@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_float8_cast_hides_no_fault_and_takes_zeros(device, launched, fault, activation):
    x = torch.zeros(20, 32, device=device, dtype=torch.bfloat16)
    zeros = float8.cast(x, torch.float8_e5m2, 128, activation)
    assert not (zeros.by_rows.float() * zeros.unit).any()
    x[3, 4] = fault
    faulty = float8.cast(x, torch.float8_e5m2, 128, activation)
    assert not faulty.by_rows.float()[3, 4].isfinite() and not faulty.by_columns.float()[4, 3].isfinite()
    assert launched == CASTS


@pytest.mark.gpu
@pytest.mark.parametrize(
    "compile, recompute, runner, fp8",
    [
        (False, False, None, False),
        (True, False, None, False),
        (False, "selective", None, False),
        (False, False, WorkingWeights, False),
        (False, False, BlockGraphs, False),
        (True, False, BlockGraphs, False),
        (False, False, None, True),
        (False, False, BlockGraphs, True),
        (True, False, BlockGraphs, True),
    ],
)
def test_the_fast_network_follows_float64(compile, recompute, runner, fp8):
    torch.manual_seed(0)
    net = CosmosDiT(num_attention_heads=2, num_layers=2, text_embed_dim=32, adaln_lora_dim=16).to(DEVICE)
    for parameter in net.parameters():  # AdaLN starts at zero, which would hide its gradients
        parameter.data += 0.02 * torch.randn_like(parameter)
    batches = [[torch.randn(*s, device=DEVICE) for s in ((2, 16, 3, 6, 10), (2, 3), (2, 200, 32))] for _ in range(2)]
    for _, _, text in batches:
        text[0, 70:] = 0

    def output_and_gradients(net, dtype):
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16):  # which leaves float64 alone
                output = net(*(tensor.to(dtype) for tensor in batch))
            output.to(dtype).square().sum().backward()
        return [output.detach(), *(parameter.grad for parameter in net.parameters())]

    expected = output_and_gradients(copy.deepcopy(net).double(), torch.float64)
    FastPath(compile, recompute, fp8, graphs=False).prepare(net, net.repeated_blocks(), torch.device("cuda"))
    net.block_runner = runner and runner()
    errors = [error(*pair) for pair in zip(output_and_gradients(net, torch.float32), expected, strict=True)]
    assert all(value < (0.25 if fp8 else 0.05) for value in errors), errors


@pytest.mark.parametrize(
    "terms, activates, keeps", [(3, True, True), (2, True, False), (3, False, True), (1, False, False)]
)
@cases(
    "shape, dtype",
    interpreter=[((2, 3, 4, 3, 96), torch.bfloat16), ((1, 1, 1, 3, 5), torch.float32)],
    cuda=[((2, 5, 56, 57, 96), torch.bfloat16), ((3, 1, 7, 9, 384), torch.float16), ((1, 2, 9, 9, 8), torch.float32)],
)
@torch.no_grad()
def test_channel_norm(device, launched, shape, dtype, terms, activates, keeps):
    torch.manual_seed(0)
    x, residual = (random(*shape, dtype=dtype, device=device) for _ in range(2))
    bias, gain = (random(shape[-1], dtype=torch.float32, device=device) for _ in range(2))
    parts = [x, bias, residual][:terms]
    total = sum(part.double() for part in parts)
    scaled = total / total.norm(dim=-1, keepdim=True) * gain
    longer = x.new_full((shape[0], 2 + shape[1], *shape[2:]), torch.nan)
    add_and_activate(Sum(*parts), gain if activates else None, x if keeps else None, longer[:, 2:])
    limit = 4 * torch.finfo(dtype).eps if dtype == torch.float32 else torch.finfo(dtype).eps
    assert error(longer[:, 2:], scaled * scaled.sigmoid() if activates else total) < limit
    assert longer[:, :2].isnan().all() and (not keeps or error(x, total) < limit)
    assert launched == {"channel_norm._forward"}
