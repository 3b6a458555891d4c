"""Each kernel against its twin in float64, forward and backward."""

import copy

import pytest
import torch

from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.cross_attention import attend_to_text, attend_to_text_torch
from lightning_cosmos.kernels.dispatch import is_hopper
from lightning_cosmos.kernels.head_norm import normalise_heads, normalise_heads_torch
from lightning_cosmos.kernels.modulation import add_and_modulate, add_and_modulate_torch
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from lightning_cosmos.networks.fast.blocks import BlockForward
from lightning_cosmos.networks.fast.fp8 import use_fp8
from lightning_cosmos.networks.fast.working_weights import WorkingWeights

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


@pytest.mark.parametrize(
    "queries, keys, lengths, dtype",
    [
        ((2, 300, 4, 128), 512, [512, 512], torch.bfloat16),
        ((4, 150, 2, 128), 200, [200, 70, 64, 0], torch.float16),
        ((1, 4200, 2, 128), 512, [130], torch.float16),  # the queries are split
        ((1, 1, 3, 64), 7, [5], torch.float16),
    ],
)
def test_cross_attention(queries, keys, lengths, dtype):
    if not is_hopper(torch.device(DEVICE)):
        pytest.skip("other GPUs run the twin")
    torch.manual_seed(0)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    real = (torch.arange(keys, device=DEVICE) < lengths[:, None])[:, :, None, None, None]

    def padded(attention):
        return lambda q, packed: (attention(q, *(packed * real).unbind(2), lengths),)

    inputs = [random(*queries, dtype=dtype), random(queries[0], keys, 2, *queries[2:], dtype=dtype)]
    assert_matches(padded(attend_to_text), padded(attend_to_text_torch), inputs)


FLOAT8_CASES = [((3000, 2048), 3072, torch.bfloat16), ((48, 80), 48, torch.float32), ((7, 16), 0, torch.float16)]


def assert_same_cast(ours, twin, columns):
    torch.testing.assert_close(ours.unit, twin.unit)
    assert error(ours.by_rows, twin.by_rows.double()) < 0.01  # a few values round to the other neighbour
    transposed = torch.nn.functional.pad(ours.by_rows.float().T, (0, columns - len(ours.by_rows)))
    assert torch.equal(ours.by_columns.float(), transposed)


@pytest.mark.parametrize("dtype, gelu", [(float8.VALUES, False), (float8.VALUES, True), (float8.GRADIENTS, False)])
@pytest.mark.parametrize("shape, columns, source", FLOAT8_CASES)
def test_float8_cast(shape, columns, source, dtype, gelu):
    torch.manual_seed(0)
    x = random(*shape, dtype=source).detach()
    assert_same_cast(float8.cast(x, dtype, columns, gelu), float8.cast_torch(x, dtype, columns, gelu), columns)


@pytest.mark.parametrize("shape, columns, source", FLOAT8_CASES)
def test_float8_cast_through_gelu(shape, columns, source):
    torch.manual_seed(0)
    d_out, x = (random(*shape, dtype=source).detach() for _ in range(2))
    arguments = (d_out, x, float8.cast(x, float8.VALUES, 0, gelu=True).unit, columns)
    (ours, gelu), (twin, twins_gelu) = (
        float8.cast_gelu_backward(*arguments),
        float8.cast_gelu_backward_torch(*arguments),
    )
    assert_same_cast(ours, twin, columns)
    assert gelu.shape == twins_gelu.shape and (not columns or error(gelu, twins_gelu.double()) < 0.01)


@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
def test_a_float8_cast_hides_no_fault_and_takes_zeros(fault):
    x = torch.zeros(20, 32, device=DEVICE, dtype=torch.bfloat16)
    zeros = float8.cast(x, torch.float8_e5m2, 128)
    assert not (zeros.by_rows.float() * zeros.unit).any()
    x[3, 4] = fault
    faulty = float8.cast(x, torch.float8_e5m2, 128)
    assert not faulty.by_rows.float()[3, 4].isfinite() and not faulty.by_columns.float()[4, 3].isfinite()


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
    for block in net.transformer_blocks:
        block.forward = BlockForward(block, compile, recompute)
    net.block_runner = runner and runner()
    if fp8:
        use_fp8(net, torch.device(DEVICE))
    errors = [error(*pair) for pair in zip(output_and_gradients(net, torch.float32), expected, strict=True)]
    assert all(value < (0.25 if fp8 else 0.05) for value in errors), errors
