import math

import pytest
import torch
from diffusers import UniPCMultistepScheduler
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, RectifiedFlow
from lightning_cosmos.diffusion.objective import guided
from lightning_cosmos.diffusion.solvers import Level, solve
from tests.diffusion.gaussian import MEAN, STD, best_edm_net, best_flow_net, normal, posterior_mean, transported

NOISE = normal(2, 2, 3, 4, 4)
NOTHING_GIVEN = torch.zeros(2, 3, dtype=torch.bool)


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("ab2", 2), ("unipc", 3)])
def test_order_of_convergence(solver, order, flow):
    def error(steps):
        ratios = [5 * 0.02 ** ((i / steps + (i / steps) ** 2) / 2) for i in range(steps + 1)]  # uneven steps
        levels = [Level(1 / (1 + r), r / (1 + r)) if flow else Level(1.0, r) for r in ratios]
        exact = posterior_mean(transported(NOISE, levels[0], levels[-1]), *levels[-1])
        return (solve(lambda x, level: posterior_mean(x, *level), NOISE, levels, solver) - exact).abs().max()

    assert math.log2(error(200) / error(400)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize(("scaling", "d"), [("edm", 0.5), ("rectified_flow", 1.0)])
def test_edm_sampler_reaches_the_exact_solution(scaling, d):
    edm = EDM(scaling=scaling, sigma_data=d)
    exact = transported(80 * NOISE, (1, 80), (1, 0), d) / d
    for steps, tolerance in ((35, 0.1), (350, 0.001)):
        drawn = edm.sample(best_edm_net(scaling, d), NOISE, torch.zeros_like(NOISE), NOTHING_GIVEN, steps)
        assert_close(drawn, exact, atol=tolerance, rtol=0)


def test_flow_sampler_reaches_the_exact_solution():
    for steps, tolerance in ((35, 0.06), (350, 0.002)):
        drawn = RectifiedFlow().sample(best_flow_net, NOISE, torch.zeros_like(NOISE), NOTHING_GIVEN, steps)
        assert_close(drawn, MEAN + STD * NOISE, atol=tolerance, rtol=0)


@pytest.mark.parametrize("steps", [1, 2, 3, 35])
def test_unipc_matches_diffusers(steps):
    def net(x, timestep):
        return (x * (1 + timestep[:, None, :, None, None])).sin()

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)
    scheduler.set_timesteps(steps)
    x = noise = NOISE.float()
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        x = scheduler.step(net(x, sigma.expand(2, 3)), timestep, x).prev_sample
    assert_close(RectifiedFlow().sample(net, noise, noise, NOTHING_GIVEN, steps), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("objective", [EDM(), RectifiedFlow()])
def test_given_frames_are_shown_clean_at_every_step_and_kept(objective):
    latents, given = normal(2, 2, 3, 4, 4, seed=1), torch.tensor([[True, False, False], [False, True, False]])
    mask, shown = given[:, None, :, None, None].expand_as(latents), []

    def net(x, timestep):
        shown.append(x[mask])
        return x.cos()

    drawn = objective.sample(net, NOISE, latents, given, 4)
    assert len(shown) >= 4
    for frames in (*shown, drawn[mask]):
        assert_close(frames, latents[mask])
    assert (drawn - latents)[~mask].abs().mean() > 0.1


def test_guidance_counts_from_zero():
    assert guided(lambda x, t: 3 * x, lambda x, t: x, 7.0)(torch.tensor(1.0), None) == 3 + 7 * 2
    assert guided(lambda x, t: 3 * x, None, 0.0)(torch.tensor(1.0), None) == 3
