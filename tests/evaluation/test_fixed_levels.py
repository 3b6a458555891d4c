"""`DiffusionModule.loss` with `val_noise_levels`."""

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, RectifiedFlow
from lightning_cosmos.modules import DiffusionModule


class Halves(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.timesteps = []

    def forward(self, x, timestep, text, *, condition_mask, padding_mask):
        self.timesteps.append(timestep)
        return x / 2


class OnlyMeans(RectifiedFlow):
    def losses(self, net, latents, noise, sigma_BT, given_BT):
        return {"loss": (net(noise, sigma_BT) - net(latents, sigma_BT)).square().mean(), "own": 3.0}


def batch(rows=(0, 1, 2), frames=3):
    video = torch.randn(3, 2, frames, 4, 4, generator=torch.Generator().manual_seed(0))[list(rows)]
    return {"video": video, "t5_text_embeddings": torch.ones(len(rows), 4, 5), "sample_seed": list(rows)}


def module(objective, levels=4):
    return DiffusionModule(net=Halves(), objective=objective, val_noise_levels=levels).eval()


def test_the_levels_are_quantiles_of_those_in_training():
    normal = torch.tensor(stats.norm.ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8])).float()
    edm = module(EDM(p_mean=0.5, p_std=1.2, high_sigma_strategy="none")).loss(batch(frames=4))
    assert_close(edm["noise_levels"], 2 * (0.5 + 1.2 * normal).exp(), rtol=2e-3, atol=0)
    flow = module(RectifiedFlow(shift=1))
    assert_close(flow.loss(batch())["noise_levels"], normal.sigmoid(), rtol=0, atol=2e-3)
    assert_close(torch.stack(flow.net.timesteps), normal.sigmoid()[:, None, None].expand(4, 3, 3), rtol=0, atol=2e-3)


@pytest.mark.parametrize("objective", [EDM(), RectifiedFlow(), OnlyMeans()], ids=["edm", "flow", "own"])
def test_a_samples_losses_are_those_that_it_has_alone(objective):
    whole = module(objective).loss(batch())
    alone = torch.stack([module(objective).loss(batch([row]))["loss"] for row in range(3)])
    assert whole["sample_losses"].shape == (3, 4)
    assert_close(whole["sample_losses"].mean(1), alone)
    assert_close(whole["loss"], alone.mean())


def test_training_is_as_without_the_option():
    assert_close(module(EDM()).train().loss(batch()), module(EDM(), None).train().loss(batch()), rtol=0, atol=0)


def test_another_loaders_batches_do_not_depend_on_the_global_seed():
    def loss(seed):
        torch.manual_seed(seed)
        return module(EDM()).loss({key: value for key, value in batch().items() if key != "sample_seed"})["loss"]

    assert loss(1) == loss(2)
