"""Cosmos 3's noise levels, loss and schedule against closed forms."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.diffusion import Cosmos3Flow
from lightning_cosmos.modules import DiffusionModule, LambdaCosine


@pytest.mark.parametrize("size, shift", [((256, 320), 3), ((832, 272), 5), ((640, 640), 5), ((720, 1280), 10)])
def test_levels_follow_the_size_and_the_kind_of_sample(size, shift):
    u = np.linspace(0.01, 0.99, 50)
    normal = torch.special.ndtri(torch.from_numpy(u))[:, None].expand(-1, 4)
    waver, logistic = 1 - u - 1.29 * (np.cos(np.pi * u / 2) ** 2 - 1 + u), 1 / (1 + np.exp(-normal[:, 0].numpy()))
    for frames, t in ((5, waver), (1, logistic)):
        assert_close(
            Cosmos3Flow().at_size(*size).noise_levels(normal, frames).numpy(), shift * t / (1 + (shift - 1) * t)
        )
        assert_close(Cosmos3Flow(shift=1.0).at_size(*size).noise_levels(normal, frames).numpy(), t)


@pytest.mark.parametrize("levels", [None, 3])
def test_a_module_shifts_by_each_batchs_own_size(levels):
    class Recorder(torch.nn.Module):
        def forward(self, x, timestep, text, **masks):
            seen.append(timestep[0, 0])
            return x

    seen, module = [], DiffusionModule(net=Recorder(), objective=Cosmos3Flow(), val_noise_levels=levels).eval()
    for side in (256, 257):
        text = torch.ones(1, 1, 1)
        module.loss({"video": torch.zeros(1, 1, 2, side, 300), "t5_text_embeddings": text, "sample_seed": [0]})
    small, large = torch.stack(seen).logit().chunk(2)
    assert_close(large - small, torch.full_like(small, math.log(5 / 3)), atol=1e-4, rtol=0)


def test_given_frames_have_no_error_and_count_in_the_scaled_mean():
    latents, noise = torch.randn(2, 1, 3, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    given, sigma = torch.tensor([[True, False, False, False]]), torch.full((1, 4), 0.3)
    losses = Cosmos3Flow(loss_scale=10.0).losses(lambda x, _: 0 * x, latents, noise, sigma, given)
    expected = (noise - latents)[:, :, 1:].square().sum() / latents.numel()
    assert_close(losses, {"loss": 10 * expected, "edm_loss": expected})


def test_the_cosine_schedule_is_that_of_transformers():
    from transformers import get_cosine_schedule_with_warmup

    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=1.0) for _ in range(2))
    schedule = LambdaCosine(ours, warm_up_steps=50, cycle_lengths=1000, f_start=0.0, f_min=0.0)
    expected = get_cosine_schedule_with_warmup(theirs, 50, 1000).lr_lambdas[0]
    assert [schedule.factor(step) for step in range(1001)] == pytest.approx([expected(step) for step in range(1001)])
    assert schedule.factor(5000) == 0
