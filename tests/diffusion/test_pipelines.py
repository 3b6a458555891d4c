"""From the same noise, `generate` follows diffusers' pipelines: text encoder, VAE, guidance and sampler together."""

import diffusers
import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, RectifiedFlow
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import T5TextEncoder, WanTokenizer
from tests import tiny_models
from tests.media.clips import numbered

SIZE = {"num_frames": 9, "height": 32, "width": 48}
STEPS, GUIDANCE = 6, 2.0


class Guardrail(torch.nn.Module):
    """The pipelines insist on one. Random weights and these prompts give it nothing to judge."""

    device, dtype = torch.device("cpu"), torch.float32

    def check_text_safety(self, prompt):
        return True


def first_frames(count):
    return torch.from_numpy(numbered(count, 32, 48)).permute(3, 0, 1, 2)[None]


def generate(module, prompt, monkeypatch, **options):
    """The noise that it started from, and the latents that it decoded."""
    seen, sample = [], module.objective.sample

    def recording(net, noise, *rest):
        seen.extend([noise, sample(net, noise, *rest)])
        return seen[1]

    monkeypatch.setattr(module.objective, "sample", recording)
    assert module.generate(prompt, guidance=GUIDANCE, **SIZE, **options).shape == (1, 3, 9, 32, 48)
    return seen


@pytest.mark.parametrize("given", [1, 5])
def test_predict2_video2world(tmp_path, monkeypatch, given):
    # The pipeline's settings: Euler steps on this range, one level fewer, and no time scaling at 24 fps.
    objective = EDM(scaling="rectified_flow", sigma_data=1.0, sigma_min=0.002, sigma_max=80.0, solver="euler")
    module = DiffusionModule(
        pretrained=tiny_models.write_pipeline(tmp_path),
        objective=objective,
        tokenizer=WanTokenizer(),
        text_encoder=T5TextEncoder(),
    )
    options = {"given": first_frames(given), "negative_prompt": "blur", "steps": STEPS - 1}
    noise, ours = generate(module, "a cat turns", monkeypatch, **options)

    vae = tiny_models.vae()
    vae.quant_conv.bias.data[16:] = -100  # it samples the posterior, where Cosmos takes the mean
    pipeline = diffusers.Cosmos2VideoToWorldPipeline(
        *tiny_models.t5(),
        tiny_models.without_torchvision(tiny_models.transformer()),
        vae,
        diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True),
        Guardrail(),
    )
    slopes, step = [], pipeline.scheduler.step
    monkeypatch.setattr(pipeline.scheduler, "step", lambda d, *a, **k: slopes.append(d) or step(d, *a, **k))
    theirs = pipeline(
        video=first_frames(given).transpose(1, 2) / 255,
        prompt="a cat turns",
        negative_prompt="blur",
        num_inference_steps=STEPS,
        guidance_scale=GUIDANCE,
        fps=24,
        latents=noise,
        output_type="latent",
        **SIZE,
    ).frames
    assert_close(ours, theirs - 0.002 * slopes[-1], atol=2e-4, rtol=0)  # it leaves out the final denoising


@pytest.mark.parametrize("given", [0, 5])
def test_predict2_5(tmp_path, monkeypatch, given):
    module = DiffusionModule(
        pretrained=tiny_models.write_pipeline(tmp_path, predict2_5=True),
        objective=RectifiedFlow(conditional_frame_timestep=0.1),
        tokenizer=WanTokenizer(),
    )
    text = tiny_models.inputs(tiny_models.WIDE_TEXT_WIDTH)["text_BLE"][:1]
    noise, ours = generate(module, text, monkeypatch, given=first_frames(given) if given else None, steps=STEPS)
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline(
        None,
        None,
        tiny_models.without_torchvision(tiny_models.transformer(predict2_5=True)),
        tiny_models.vae(),
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
        Guardrail(),
    )
    theirs = pipeline(
        video=first_frames(given) / 127.5 - 1 if given else None,
        prompt_embeds=text,
        negative_prompt_embeds=torch.zeros_like(text),
        num_inference_steps=STEPS,
        guidance_scale=GUIDANCE,
        latents=noise,
        output_type="latent",
        **SIZE,
    ).frames
    assert_close(ours, theirs, atol=2e-4, rtol=0)
