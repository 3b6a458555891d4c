"""Cosmos 3's kernels against float64: interpreted, and compiled on a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F

from lightning_cosmos import internals
from lightning_cosmos.kernels import joint_attention
from lightning_cosmos.kernels.joint_attention import FusedJointAttention, attend_jointly_torch
from lightning_cosmos.networks import Cosmos3DiT
from lightning_cosmos.networks.fast import blocks
from lightning_cosmos.networks.fast.path import FastPath
from tests.kernels.test_network_kernels import assert_matches, cases, error, random


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(joint_attention, "_is_right", {})


def one_by_one(q, k, v, text_k, text_v, lengths):
    """With no padding and no mask."""
    outputs = []
    for i, length in enumerate(lengths.tolist()):
        parts = q[i], torch.cat([k[i], text_k[i, :length]]), torch.cat([v[i], text_v[i, :length].to(v.dtype)])
        outputs.append(F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in parts), enable_gqa=True))
    return (torch.stack(outputs).transpose(1, 2),)


@cases(
    "queries, groups, rows, lengths, dtype",
    interpreter=[((4, 70, 4, 64), 2, 130, [130, 70, 64, 0], torch.float16), ((1, 3, 1, 128), 1, 7, [5], torch.float16)],
    cuda=[
        ((4, 1536, 16, 128), 8, 1024, [1024, 700, 64, 0], torch.bfloat16),
        ((1, 12090, 4, 128), 1, 128, [33], torch.float16),
        ((2, 129, 2, 64), 2, 7, [5, 7], torch.float16),
    ],
)
def test_joint_attention(device, launched, queries, groups, rows, lengths, dtype):
    if device == "cuda" and not joint_attention.is_hopper(torch.device(device)):
        pytest.skip("other GPUs use the masked version")
    torch.manual_seed(0)
    (B, S, _, E), like = queries, {"dtype": dtype, "device": device}
    inputs = [random(*queries, **like), *(random(B, n, groups, E, **like) for n in (S, S, rows))]
    text_v = random(B, rows, 3, groups, E, **like).detach()[:, :, 1]  # a slice, as in the network
    constants = [text_v, torch.tensor(lengths, dtype=torch.int32, device=device)]
    assert_matches(lambda *each: (FusedJointAttention.apply(*each),), one_by_one, inputs, constants)
    assert launched == {f"joint_attention.{name}" for name in ("_forward", "_query_backward", "_key_backward")}
    expected = one_by_one(*(each.double() for each in inputs), *constants)[0]
    assert error(attend_jointly_torch(*inputs, *constants), expected) < torch.finfo(dtype).eps


def test_the_calls_of_cudnn_fit_torchs_operators():
    q, k = torch.empty(2, 9, 4, 64, device="meta"), torch.empty(2, 9, 2, 64, device="meta")
    out, log_sums = internals.attention_and_log_sums(q, k, k)
    assert (out.shape, log_sums.shape) == (q.shape, (2, 4, 9))
    assert [each.shape for each in internals.attention_gradients(q, q, k, k, out, log_sums)] == [
        q.shape,
        *[k.shape] * 2,
    ]


@cases("fault", interpreter=[("raises",), ("is wrong",), ("gives NaN",)], cuda=[])
def test_a_fused_attention_that_fails_its_check_is_not_used(device, monkeypatch, caplog, fault):
    def faulty(*arguments, real=internals.attention_and_log_sums):
        out, log_sums = real(*arguments)
        return out, log_sums * {"is wrong": 1.44, "gives NaN": torch.nan}[fault]

    monkeypatch.setattr(internals, "attention_and_log_sums", faulty)
    q = random(1, 128, 1, 64, dtype=torch.float16, device=device)
    joint_attention.try_fused(q, 64)
    out = joint_attention.attend_jointly(q, q, q, q, q.detach(), torch.tensor([3]))
    assert "fails its check" in caplog.text and "Fused" not in type(out.grad_fn).__name__


@cases(
    "kind, compile, dtype",
    interpreter=[("relu2", "aot_eager", torch.float16)],
    cuda=[(kind, compile, torch.bfloat16) for kind in ("relu2", "silu") for compile in (None, "inductor")],
)
def test_the_network_on_its_kernels_follows_float64_and_attends_once(
    device, launched, monkeypatch, kind, compile, dtype
):
    monkeypatch.setattr(joint_attention, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(blocks, "_compiled_run", lambda: compiled)
    compiled = torch.compile(blocks._run, backend=compile or "eager", dynamic=False, fullgraph=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 64, "latent_channel": 2}
    net = Cosmos3DiT(**sizes, num_attention_heads=2, num_key_value_heads=1, hidden_act=kind, rms_norm_eps=0.1).to(
        device
    )
    exact = copy.deepcopy(net).double()
    FastPath(bool(compile), "selective", fp8=False, graphs=False).prepare(net, net.layers, torch.device(device))
    x, sigma, text = (torch.randn(*shape, device=device) for shape in [(2, 2, 2, 2, 4), (2,), (2, 5, net.text_width)])
    text[1, 2:] = 0
    joint_attention.try_fused(x.to(dtype), 64)
    calls, real = [], internals.attention_and_log_sums
    monkeypatch.setattr(internals, "attention_and_log_sums", lambda *each: calls.append(1) or real(*each))
    with torch.autocast(device, dtype):
        ours = net(x, sigma, text)
    theirs = exact(x.double(), sigma.double(), text.double())
    for output in (ours, theirs):
        (output * x).sum().backward()
    pairs = [(ours, theirs), *((a.grad, b.grad) for a, b in zip(net.parameters(), exact.parameters(), strict=True))]
    assert max(error(*pair) for pair in pairs) < 10 * torch.finfo(dtype).eps
    assert "head_norm._backward" in launched
    assert len(calls) == 2 * joint_attention.is_hopper(torch.device(device))  # recomputation keeps its result
