import math

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, Conditioning, RectifiedFlow
from lightning_cosmos.diffusion.objective import DRAWS
from lightning_cosmos.errors import InputError
from tests.diffusion.gaussian import MEAN, STD, best_edm_net, best_flow_net, normal, table

SCALINGS = [("edm", 0.5), ("rectified_flow", 1.0)]
GIVEN = torch.tensor([[True, False, False], [True, True, False], [False, False, False], [False, True, False]])
LATENTS, NOISE = normal(4, 2, 3, 4, 4, seed=1), normal(4, 2, 3, 4, 4, seed=2)


def wide(values_BT):
    return values_BT[:, None, :, None, None]


def some_net(x, timestep):
    """It mixes frames, so what the given frames hold reaches the others' loss."""
    seen = x.sin() + wide(timestep)
    return seen + seen.mean(2, keepdim=True)


@pytest.mark.parametrize(("scaling", "d"), SCALINGS)
def test_edm_loss_follows_the_table(scaling, d):
    sigma = torch.tensor([0.002, 0.7, 80.0, 1e5], dtype=torch.float64)[:, None].expand(4, 3)
    x0 = LATENTS * d
    x = x0 + wide(sigma) * NOISE
    c_skip, c_out, c_in, c_noise, weight = table(scaling, sigma, d)
    c_noise = torch.where(GIVEN, table(scaling, torch.tensor(1e-4, dtype=torch.float64), d)[3], c_noise)
    prediction = some_net(torch.where(wide(GIVEN), x0 / d, wide(c_in) * x), c_noise)
    error = (wide(c_skip) * x + wide(c_out) * prediction - x0).square() * wide(~GIVEN)

    losses = EDM(scaling=scaling, sigma_data=d).losses(some_net, LATENTS, NOISE, sigma, GIVEN)
    weighted = (wide(weight) * error).mean()
    assert_close(losses, {"loss": 10 * weighted, "edm_loss": weighted, "mse_loss": error.mean()}, rtol=1e-9, atol=0)


@pytest.mark.parametrize("given_timestep", [-1.0, 0.0, 0.1])
def test_flow_loss_follows_its_definition(given_timestep):
    sigma = torch.tensor([0.005, 0.3, 0.9, 1.0], dtype=torch.float64)[:, None].expand(4, 3)
    x = torch.where(wide(GIVEN), LATENTS, wide(sigma) * NOISE + wide(1 - sigma) * LATENTS)
    timestep = sigma if given_timestep < 0 else torch.where(GIVEN, given_timestep * 0.001, sigma)
    expected = ((some_net(x, timestep) - (NOISE - LATENTS)).square() * wide(~GIVEN)).mean()
    losses = RectifiedFlow(conditional_frame_timestep=given_timestep).losses(some_net, LATENTS, NOISE, sigma, GIVEN)
    assert_close(losses, {"loss": expected, "edm_loss": expected}, rtol=1e-9, atol=0)


def gaussian_loss(objective, net, sigma, given):
    latents, noise = MEAN + STD * normal(1, 4, 4, 128, 128, seed=3), normal(1, 4, 4, 128, 128, seed=4)
    sigma_BT = torch.full((1, 4), sigma, dtype=torch.float64)
    return objective.losses(net, latents, noise, sigma_BT, torch.arange(4)[None] < given)["edm_loss"].item()


@pytest.mark.parametrize(("sigma", "given"), [(0.05, 0), (0.6, 1), (0.95, 3)])
def test_best_denoiser_leaves_the_posterior_variance_and_given_frames_count_in_the_mean(sigma, given):
    share = (4 - given) / 4
    flow = STD**2 / ((1 - sigma) ** 2 * STD**2 + sigma**2)
    assert gaussian_loss(RectifiedFlow(), best_flow_net, sigma, given) == pytest.approx(share * flow, rel=0.02)
    for scaling, d in SCALINGS:
        weight = table(scaling, torch.tensor(sigma), d)[4].item()
        variance = (STD * d * sigma) ** 2 / ((STD * d) ** 2 + sigma**2)
        found = gaussian_loss(EDM(scaling=scaling, sigma_data=d), best_edm_net(scaling, d), sigma, given)
        assert found == pytest.approx(share * weight * variance, rel=0.02)


@pytest.mark.parametrize(("frames", "adjust", "factor"), [(1, True, 1), (24, True, 24**0.5), (24, False, 1)])
def test_edm_levels_are_log_normal(frames, adjust, factor):
    strategy = "none" if frames > 1 else "log_uniform"  # images are never redrawn
    edm = EDM(p_mean=math.log(4), p_std=1.2, adjust_video_noise=adjust, high_sigma_strategy=strategy)
    logs = edm.noise_levels(normal(100_000, DRAWS), frames).log()
    assert (logs.mean().item(), logs.std().item()) == pytest.approx((math.log(4 * factor), 1.2), abs=0.015)


@pytest.mark.parametrize(
    ("strategy", "low", "high", "warp"), [("uniform", 80, 2000, lambda x: x), ("log_uniform", 200, 1e5, torch.log)]
)
def test_one_video_in_twenty_gets_a_high_level(strategy, low, high, warp):
    sigma = EDM(p_std=0.1, high_sigma_strategy=strategy).noise_levels(normal(200_000, DRAWS), 4)
    redrawn = sigma[sigma > 10]
    assert len(redrawn) / len(sigma) == pytest.approx(0.05, abs=0.002)
    start, end = warp(torch.tensor([low, high], dtype=torch.float64))
    places = ((warp(redrawn) - start) / (end - start)).sort().values
    assert_close(places, torch.linspace(0, 1, len(places), dtype=torch.float64), atol=0.02, rtol=0)


@pytest.mark.parametrize("distribution", ["logit_normal", "uniform"])
def test_flow_levels_are_a_shifted_grid(distribution):
    sigma = RectifiedFlow(time_distribution=distribution).noise_levels(normal(100_000, DRAWS), 3)
    steps = 1000 * (1 - sigma / (5 - 4 * sigma))
    assert_close(steps, steps.round())
    for u in (0.1, 0.3, 0.5, 0.8):
        expected = u if distribution == "uniform" else (1 + math.erf(math.log(u / (1 - u)) / 2**0.5)) / 2
        assert (steps.round() < 1000 * u).double().mean().item() == pytest.approx(expected, abs=0.006)


def test_extreme_draws_give_usable_flow_levels():
    levels = RectifiedFlow().noise_levels(torch.tensor([[-40.0], [40.0]]), 3)
    assert levels.tolist() == pytest.approx([1, 0.005 / 1.004], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "frames", "shares"),
    [
        ({"frame_dropout": 0.0}, 5, [0, 0.5, 0.5]),
        ({"frame_dropout": 0.2}, 5, [0.2, 0.4, 0.4]),
        ({"frame_dropout": 0.0, "frame_probabilities": [0.5, 0.25, 0.25]}, 5, [0.5, 0.25, 0.25]),
        ({"frame_dropout": 0.0}, 2, [0, 1, 0]),
        ({"frame_dropout": 0.0}, 1, [1, 0, 0]),
    ],
)
def test_given_frames_and_text_dropout(settings, frames, shares):
    conditioning, draws = Conditioning(**settings), normal(100_000, 3)
    given, kept = conditioning.given_frames(draws, frames), conditioning.keeps_text(draws)
    assert torch.equal(given, given.sort(descending=True).values)
    assert kept.double().mean().item() == pytest.approx(0.8, abs=0.005)
    for counts in (given.sum(1), given.sum(1)[~kept]):  # the two are independent
        assert (counts.bincount(minlength=3) / len(counts)).tolist() == pytest.approx(shares, abs=0.012)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (EDM, {"scaling": "rectified_flow"}, "needs sigma_data: 1"),
        (EDM, {"sigma_min": 100.0}, "sigma_min < sigma_max"),
        (EDM, {"solver": "heun"}, "solver is heun; use euler, ab2, unipc"),
        (EDM, {"high_sigma_strategy": "log"}, "high_sigma_strategy is log"),
        (RectifiedFlow, {"shift": 0.0}, "positive"),
        (RectifiedFlow, {"time_distribution": "normal"}, "time_distribution is normal"),
        (Conditioning, {"frame_probabilities": [0.5, 0.2]}, "add up to 1"),
        (Conditioning, {"text_dropout": 20}, r"\[0, 1\]"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(InputError, match=message):
        kind(**settings)
