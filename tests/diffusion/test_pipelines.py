"""From a prompt and the same noise to pixels, each released model follows its pipeline in diffusers, to 1e-4."""

import itertools
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos2_text2image
from torch.testing import assert_close

from lightning_cosmos.modules import released_module
from lightning_cosmos.networks import LoRA
from tests import tiny_models
from tests.media.clips import numbered

PICTURE = {"height": 32, "width": 48}
CLIP = {"num_frames": 9, **PICTURE}
PROMPT, TOLERANCE = "A cat turns its head", 1e-4


class Guardrail(torch.nn.Module):
    """The pipelines insist on one. Random weights and these prompts give it nothing to judge."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, video):
        return video


def first_frames(count):
    return torch.from_numpy(numbered(count, 32, 48)).permute(3, 0, 1, 2)[None]


def record(owner, name, monkeypatch):
    """The arguments and the result of the method's last call."""
    seen, method = {}, getattr(owner, name)

    def recording(*arguments, **options):
        seen.update(arguments=arguments, result=method(*arguments, **options))
        return seen["result"]

    monkeypatch.setattr(owner, name, recording)
    return seen


class Comparison:
    def __init__(self, family, folder, monkeypatch, **arguments):
        torch.manual_seed(0)  # for what is left of the posterior's variance
        self.parts = tiny_models.parts_of(family)
        self.module = released_module(tiny_models.write_parts(folder, self.parts), **arguments)
        tiny_models.without_torchvision(self.parts["transformer"])
        self.parts["vae"].quant_conv.bias.data[16:] = -100  # diffusers samples the posterior; Cosmos takes the mean
        self.sampled = record(self.module.objective, "sample", monkeypatch)
        self.decoded = record(self.parts["vae"], "decode", monkeypatch)

    def generate(self, **options):
        """With the model's own settings but for these. Returns the noise that it started from."""
        self.pixels = self.module.generate(PROMPT, **self.module.sampling_options() | options)
        return self.sampled["arguments"][1]

    def assert_same(self):
        """Our pixels are theirs, rounded to bytes."""
        config = self.parts["vae"].config
        mean, std = (torch.tensor(config[name]).view(16, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        latents = (self.decoded["arguments"][0] - mean) / std
        assert_close(self.sampled["result"], latents, atol=TOLERANCE, rtol=0)
        assert_close(self.pixels / 127.5 - 1, self.decoded["result"][0], atol=0.5 / 127.5 + TOLERANCE, rtol=0)
        assert self.pixels.float().std() > 5
        print(f"Largest difference in the latents: {(self.sampled['result'] - latents).abs().max():.1e}")


def predict2(kind, parts):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    return kind(**parts, scheduler=scheduler, safety_checker=Guardrail())


@pytest.mark.parametrize(
    ("given", "ours", "theirs"), [(1, {"fps": [16]}, {}), (5, {"fps": [16]}, {}), (1, {}, {"fps": 24})]
)
def test_predict2_video2world(tmp_path, monkeypatch, given, ours, theirs):
    """diffusers differs from NVIDIA in its sampler, and in stretching time by 24 / fps. Either side can be told so."""
    both = Comparison("Video2World", tmp_path, monkeypatch)
    both.module.objective.sampler = "diffusers"
    noise = both.generate(given=first_frames(given), extra_inputs=ours, **CLIP)
    pipeline = predict2(diffusers.Cosmos2VideoToWorldPipeline, both.parts)
    pipeline(video=first_frames(given).transpose(1, 2) / 255, prompt=PROMPT, latents=noise, **theirs, **CLIP)
    both.assert_same()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"guidance": 7.0, "negative_prompt": pipeline_cosmos2_text2image.DEFAULT_NEGATIVE_PROMPT}, {}),
        ({}, {"guidance_scale": 4.0, "negative_prompt_embeds": torch.zeros(1, 512, 16)}),
    ],
    ids=["diffusers' guidance", "NVIDIA's guidance"],
)
def test_predict2_text2image(tmp_path, monkeypatch, ours, theirs):
    both = Comparison("Text2Image", tmp_path, monkeypatch)
    both.module.objective.sampler = "diffusers"
    noise = both.generate(**ours, **PICTURE)
    predict2(diffusers.Cosmos2TextToImagePipeline, both.parts)(PROMPT, latents=noise, **theirs, **PICTURE)
    both.assert_same()


def predict2_5(parts, given, noise, scheduler, **options):
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline(**parts, scheduler=scheduler, safety_checker=Guardrail())
    start = {"video": first_frames(given) / 127.5 - 1, "num_latent_conditional_frames": 1 + given // 4} if given else {}
    pipeline(prompt=PROMPT, latents=noise, **start, **options, **CLIP)


def unipc(**levels):
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, **levels)


@pytest.mark.parametrize(("given", "lora"), [(0, None), (5, None), (1, LoRA(rank=2))])
def test_predict2_5_post_trained(tmp_path, monkeypatch, given, lora):
    """Under new adapters, which change nothing, the text encoder applies the projection."""
    both = Comparison("Predict2.5", tmp_path, monkeypatch, lora=lora)
    assert both.module.embed(PROMPT).shape[-1] == (tiny_models.TEXT_WIDTH if lora else tiny_models.WIDE_TEXT_WIDTH)
    noise = both.generate(given=first_frames(given) if given else None, **CLIP)
    predict2_5(both.parts, given, noise, unipc(use_karras_sigmas=True, sigma_max=200, sigma_min=0.01))
    both.assert_same()


@pytest.mark.parametrize("sampler", ["shift", "even"])
def test_predict2_5_pre_trained(tmp_path, monkeypatch, sampler):
    """diffusers has no preset for it. `even` has the levels of its shifted UniPC, and `shift` is NVIDIA's."""
    both, scheduler = Comparison("Predict2.5", tmp_path / "pre-trained", monkeypatch), unipc(flow_shift=5.0)
    if sampler == "even":
        both.module.objective.sampler = sampler
    else:
        levels = 0.999 * (1 - np.arange(35) / 35)
        monkeypatch.setattr(scheduler, "set_timesteps", partial(scheduler.set_timesteps, sigmas=levels))
    noise = both.generate(given=first_frames(1), **CLIP)
    predict2_5(both.parts, 1, noise, scheduler, num_inference_steps=35, conditional_frame_timestep=-1)
    both.assert_same()


@pytest.mark.parametrize("steps", [4, 2])
def test_predict2_5_distilled(tmp_path, monkeypatch, steps):
    """No pipeline runs it, so this follows the formula, with diffusers' network and text."""
    both, calls = Comparison("Predict2.5", tmp_path / "distilled", monkeypatch), []
    both.module.net.register_forward_pre_hook(lambda _, arguments: calls.append(len(arguments[0])))
    x = noise = both.generate(given=first_frames(1), **({"steps": steps} if steps < 4 else {}), **CLIP)
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline(**both.parts, scheduler=unipc(), safety_checker=Guardrail())
    start, given = both.sampled["arguments"][2:4]
    mask, sigmas = given[:, None, :, None, None], [1, 15 / 16, 5 / 6, 5 / 8, 0]
    with torch.no_grad():
        conditions = pipeline.encode_prompt(PROMPT)[0], given, torch.zeros(1, 1, 32, 48)
        for sigma, lower in itertools.pairwise(sigmas[: steps + 1]):
            x, timestep = torch.where(mask, start, x), torch.where(given, 1e-4, float(sigma))
            clean = x - sigma * tiny_models.call_diffusers(both.parts["transformer"], x, timestep, *conditions)
            x = (1 - lower) * clean + lower * noise
    assert_close(both.sampled["result"], torch.where(mask, start, clean), atol=TOLERANCE, rtol=0)
    assert calls == [1] * steps


def test_anima(tmp_path, monkeypatch):
    both = Comparison("Anima", tmp_path, monkeypatch)
    noise = both.generate(**PICTURE)
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    pipeline.update_components(**both.parts, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    pipeline(prompt=PROMPT, latents=noise, **PICTURE)
    both.assert_same()
