"""The sampling path against a network that is called plainly, once for each of guidance's branches."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_cosmos import InputError
from lightning_cosmos.diffusion import EDM, RectifiedFlow
from lightning_cosmos.diffusion.objective import bind, guided
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.networks.fast import memory_plan, sampling
from lightning_cosmos.networks.fast.sampling import SamplingPath
from lightning_cosmos.networks.predict.layers import CrossAttention
from tests.networks.fast.tapes import Tape, use_tapes
from tests.tiny_models import randomise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STEPS, BLOCKS = 4, 3


def module(device="cpu", kind=CosmosDiT, **options):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 4}
    model = DiffusionModule(net=kind(in_channels=4, out_channels=3, num_layers=BLOCKS, **sizes), **options)
    model.configure_model()
    return randomise(model, 0).to(device)


def problem(device="cpu", given=(2, 3), seed=0):
    generator = torch.Generator().manual_seed(seed)
    latents, text, negative = (torch.randn(*s, generator=generator) for s in [(2, 3, 4, 4, 8), (2, 5, 16), (1, 5, 16)])
    given_BT = torch.arange(4) < torch.tensor(given)[:, None]
    return ModelInputs(latents.to(device), text.to(device), given_BT.to(device), extra={}), negative.to(device)


def fast(model, inputs, negative, guidance=2.0, **options):
    with model.inference(**{"dtype": "float32", **options}):
        return model.generate_latents(inputs, STEPS, guidance, 0, negative)


@torch.no_grad()
def plain(model, inputs, negative, guidance=2.0):
    latents, text, given_BT, *_ = inputs
    with pytest.MonkeyPatch.context() as patch:  # for the noise that `generate_latents` draws
        patch.setattr(type(model.objective), "sample", lambda self, net, noise, *rest, **options: noise)
        noise = model.generate_latents(inputs, STEPS)
    net = guided(*(bind(model.net, each, given_BT, {}) for each in (text, negative.expand_as(text))), guidance)
    return model.objective.sample(net, noise, latents, given_BT, STEPS)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", [RectifiedFlow, EDM])
@pytest.mark.parametrize("given, guidance, rank", [((0, 0), 0.0, 0), ((2, 3), 2.0, 0), ((1, 0), 2.0, 2)])
def test_it_gives_the_plain_result(device, objective, given, guidance, rank):
    model = module(device, objective=objective(), lora=LoRA(rank=rank, alpha=3) if rank else None)
    case = (*problem(device, given), guidance)
    assert error(fast(model, *case), plain(model, *case)) < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("dtype, least, most", [("bfloat16", 1e-4, 0.02), ("float8", 0.005, 0.15)])
def test_lower_precisions_stay_close(device, rank, dtype, least, most):
    model, case = module(device, lora=LoRA(rank=rank) if rank else None), (*problem(device), 0.5)
    assert least < error(fast(model, *case, dtype=dtype), plain(model, *case)) < most


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_compiled_blocks_give_the_same(device):
    model, case = module(device), problem(device)
    assert error(fast(model, *case, compile=True), plain(model, *case)) < 1e-4


def test_it_does_less_work(monkeypatch):
    model, case, flops = module(), problem(), []
    for sample in (plain, fast):
        with FlopCounterMode(display=False) as counter:
            sample(model, *case)
        flops.append(counter.get_total_flops())
    assert flops[1] < 0.85 * flops[0]

    reads, casts = [], Mock(wraps=sampling._matrix)
    monkeypatch.setattr(CrossAttention, "read", lambda *args, read=CrossAttention.read: reads.append(1) or read(*args))
    monkeypatch.setattr(sampling, "_matrix", casts)
    with model.inference("bfloat16"):
        for _ in range(2):
            fast(model, *case, dtype=None)
    assert len(reads) == 2 * BLOCKS
    assert casts.call_count == BLOCKS * len(model.net.transformer_blocks[0].stacks())


def test_without_room_nothing_is_kept_and_the_result_is_the_same(monkeypatch):
    model, case, path = module(), problem(), SamplingPath()
    roomy = fast(model, *case, dtype="bfloat16")
    use_tapes(monkeypatch)
    monkeypatch.setattr(memory_plan, "room", lambda device: 0)
    assert torch.equal(fast(model, *case, dtype="bfloat16", path=path), roomy)
    assert not path._matrices and not Tape.samplings


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8"])
def test_graphs_follow_new_texts_shapes_and_weights(monkeypatch, device, dtype):
    def results():
        model, path, seen = module(device), SamplingPath(), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
        for seed, guidance in [(0, 2.0), (1, 2.0), (2, 0.0), (0, 2.0), (0, 2.0), (0, 2.0)]:
            if len(seen) == 4:
                model.load_state_dict(randomise(module(), 1).state_dict())
            if len(seen) == 5:
                for weight in model.net.transformer_blocks.parameters():
                    weight.grad = torch.ones_like(weight)
                optimizer.step()
            kept = path if graphs else None
            seen.append(fast(model, *problem(device, seed=seed), guidance, dtype=dtype, path=kept))
        return torch.stack(seen)

    with monkeypatch.context() as patch:
        patch.setattr(sampling, "_LARGEST_GRAPH", graphs := 0)
        expected = results()
    if device == "cpu":
        use_tapes(monkeypatch)
    graphs = True
    assert torch.equal(results(), expected) and (Tape.samplings or device == "cuda")


def test_a_users_code_sees_each_branch_and_every_frame():
    class Own(CosmosDiT):
        def forward(self, x, *args, **kwargs):
            return (output := super().forward(x, *args, **kwargs)) - output.mean()

    own, hooked, case, seen = module(kind=Own), module(), problem(), []
    hooked.net.transformer_blocks[-1].ff.register_forward_hook(lambda ff, inputs, output: seen.append(output.shape[:2]))
    for model in (own, hooked):
        assert error(fast(model, *case), plain(model, *case)) < 1e-4
    assert seen == [(2, 4)] * 4 * STEPS
    with pytest.raises(InputError, match="float8 needs"):
        fast(hooked, *case, dtype="float8")


def test_weights_that_are_rounded_for_good_sample_the_same():
    model, case = module(), problem()
    before = fast(model, *case, dtype="bfloat16")
    model.round_for_sampling(torch.device("cpu"), "bfloat16")
    assert model.net.transformer_blocks[0].attn1.to_q.weight.dtype == torch.bfloat16
    assert torch.equal(fast(model, *case, dtype="bfloat16"), before)
