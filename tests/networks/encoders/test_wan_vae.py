"""Our forward pass against diffusers', which works four frames at a time."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.kernels import channel_norm
from lightning_cosmos.networks import WanTokenizer
from lightning_cosmos.networks.encoders import wan_layers
from lightning_cosmos.networks.encoders.wan_vae import WanVAE
from tests import tiny_models
from tests.memory import Allocations

PLENTY = 2**40


@pytest.fixture(scope="module")
def model():
    """The released layout at a twelfth of its width, so that it has shortcuts, and every tensor matters."""
    from diffusers import AutoencoderKLWan

    vae = tiny_models.randomise(AutoencoderKLWan(base_dim=8), 0).requires_grad_(False)
    vae.decoder.conv_out.weight.mul_(0.5)  # or most pixels would be clipped
    vae.decoder.conv_out.bias.zero_()
    return vae


def clips(count, frames, height=16, width=24):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 3, frames, height, width), dtype=torch.uint8, generator=generator)


def statistics(model):
    return (
        torch.tensor(model.config[f"latents_{name}"]).to(model.device).view(16, 1, 1, 1) for name in ("mean", "std")
    )


def their_latents(model, pixels):
    mean, std = statistics(model)
    return (model.encode((pixels / 127.5 - 1).to(model.dtype)).latent_dist.mode() - mean) / std


def their_pixels(model, latents):
    mean, std = statistics(model)
    return (model.decode((latents * std + mean).to(model.dtype)).sample.float() + 1) * 127.5


@pytest.mark.parametrize("frames", [1, 5, 17])
@pytest.mark.parametrize("budget", [PLENTY, 2_200_000, 1_000_000, 1], ids=["whole", "by clip", "in twos", "in ones"])
def test_any_split_gives_diffusers_latents_and_pixels(model, frames, budget):
    pixels, ours = clips(3, frames), WanVAE(model)
    latents = their_latents(model, pixels)
    assert_close(ours.encode(pixels, budget), latents, atol=2e-5, rtol=0)
    expected = their_pixels(model, latents)
    assert_close(ours.decode(latents, budget).float(), expected, atol=0.51, rtol=0)
    assert ((expected > 1) & (expected < 254)).float().mean() > 0.8


@pytest.mark.parametrize("black, frames", [(1, 8), (5, 4), (9, 12)])
def test_a_black_start_is_encoded_once_and_changes_nothing(model, black, frames):
    ours = WanVAE(model)
    for size, budget in (((16, 24), PLENTY), ((16, 24), 1), ((8, 8), PLENTY)):
        whole = clips(2, black + frames, *size)
        whole[:, :, :black] = 0
        assert_close(ours.encode(whole[:, :, black:], budget, black), their_latents(model, whole), atol=2e-5, rtol=0)


def test_a_subclass_that_encodes_its_own_way_also_sees_the_black_frames(model, tmp_path):
    class Halved(WanTokenizer):
        def encode(self, pixels):
            return super().encode(pixels) / 2

    model.save_pretrained(tmp_path)
    plain, halved = (kind(source=str(tmp_path)).encode_after_black(clips(1, 4), 5) for kind in (WanTokenizer, Halved))
    assert_close(halved, plain / 2, atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_bf16_the_error_is_no_worse_than_diffusers(model, device):
    pixels, rounded = clips(2, 9, 32, 32), copy.deepcopy(model).to(device, torch.bfloat16)
    latents, ours = their_latents(model, pixels), WanVAE(rounded)

    def error(actual, expected):
        return (actual.cpu().float() - expected).norm()

    there = pixels.to(device)
    assert 0 < error(ours.encode(there, PLENTY), latents) <= error(their_latents(rounded, there), latents)
    exact, there = their_pixels(model, latents), latents.to(device)
    assert error(ours.decode(there, PLENTY), exact) <= error(their_pixels(rounded, there).round(), exact)


@pytest.mark.parametrize("way", ["encode", "decode"])
def test_memory_stays_in_the_budget(model, way, monkeypatch):
    def as_one_kernel(*arguments):  # which has no temporary tensors
        with torch.utils._python_dispatch._disable_current_modes():
            channel_norm.add_and_activate(*arguments)

    monkeypatch.setattr(wan_layers, "add_and_activate", as_one_kernel)
    ours, budget, pixels = WanVAE(model), 4_000_000, clips(2, 65, 32, 32)
    source = pixels if way == "encode" else torch.randn(2, 16, 17, 4, 4)
    getattr(ours, way)(source[:, :, :1], budget)  # lays out the weights
    peaks = []
    for each in (budget, PLENTY):
        with Allocations() as memory:
            result = getattr(ours, way)(source, each)
        peaks.append(memory.peak - result.nbytes)
    assert 0.5 * budget < peaks[0] <= budget < peaks[1] / 3


def test_the_budget_is_no_part_of_a_caches_key():
    released = json.dumps(["WanTokenizer", {"dtype": "float32", "source": "org/model"}])
    assert WanTokenizer(source="org/model", memory_gib=1.0).fingerprint() == released


def test_the_vae_of_qwen_image_opens(tmp_path):
    from diffusers import AutoencoderKLQwenImage

    theirs = tiny_models.randomise(AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1), 0).requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    pixels = clips(2, 1)
    assert_close(WanTokenizer(source=str(tmp_path)).encode(pixels), their_latents(theirs, pixels), atol=2e-5, rtol=0)
