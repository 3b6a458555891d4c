"""What `DiffusionModule.loss` shows the network."""

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, Conditioning, RectifiedFlow
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import HashTextEncoder


class Recorder(torch.nn.Module):
    def forward(self, x, timestep, text, *, condition_mask, padding_mask):
        self.seen = {"x": x, "timestep": timestep, "text": text, "given": condition_mask}
        return x


def shown(seeds, training=True, **extra):
    module = DiffusionModule(net=Recorder()).train(training)
    batch = {"video": torch.ones(len(seeds), 2, 3, 2, 2), "t5_text_embeddings": torch.ones(len(seeds), 4, 5)}
    module.loss({**batch, "sample_seed": list(seeds), **extra})
    assert all(value.eq(1).all() for value in batch.values())  # the batch is not changed
    return module.net.seen


@pytest.mark.parametrize(("training", "share"), [(True, 0.2), (False, 0.0)])
def test_text_is_dropped_whole_and_only_in_training(training, share):
    kept = shown(range(4000), training)["text"].mean((1, 2))
    assert set(kept.tolist()) <= {0.0, 1.0}
    assert 1 - kept.mean().item() == pytest.approx(share, abs=0.02)


def test_a_samples_randomness_depends_on_its_seed_alone():
    whole = shown(range(8))
    assert_close(shown([5, 2]), {name: value[[5, 2]] for name, value in whole.items()})
    assert not torch.equal(whole["x"][5], whole["x"][2])


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"num_conditional_frames": 1}, [[1, 0, 0], [1, 0, 0]]),
        ({"num_conditional_frames": torch.tensor([0, 2])}, [[0, 0, 0], [1, 1, 0]]),
        ({"condition_mask": torch.tensor([[0, 0, 1], [1, 0, 1]])}, [[0, 0, 1], [1, 0, 1]]),
    ],
)
def test_a_batch_can_choose_its_given_frames(extra, expected):
    seen = shown([0, 1], **extra)
    assert seen["given"].tolist() == seen["x"].eq(1).all((1, 3, 4)).tolist() == expected


def latents_batch():
    generator = torch.Generator().manual_seed(0)
    video, text = (torch.randn(shape, generator=generator) for shape in ((2, 3, 3, 2, 2), (2, 4, 5)))
    return {"video": video, "t5_text_embeddings": text, "sample_seed": [0, 1], "num_conditional_frames": 0}


@pytest.mark.parametrize("objective", [EDM(), RectifiedFlow()], ids=["edm", "flow"])
def test_weights_count_each_frames_error(objective):
    def loss(weights):
        class Weighted(DiffusionModule):
            def model_inputs(self, batch):
                return super().model_inputs(batch)._replace(weights=weights)

        return Weighted(net=Recorder(), objective=objective).loss(latents_batch())["loss"]

    alone = torch.stack([loss(frame.view(2, 3)) for frame in torch.eye(6)])
    assert len(set(alone.tolist())) == 6
    assert_close(loss(None), alone.sum())
    assert_close(loss(torch.arange(6.0).view(2, 3)), alone @ torch.arange(6.0))


def test_an_objective_that_defines_only_losses_still_trains():
    class Whole(RectifiedFlow):
        def losses(self, net, latents, noise, sigma_BT, given_BT):
            return {"loss": net(latents, sigma_BT).sum()}

    batch = latents_batch()
    assert DiffusionModule(net=Recorder(), objective=Whole()).loss(batch)["loss"] == batch["video"].sum()


class Sevens(HashTextEncoder):
    def no_text(self, text_BLE):
        return torch.full((text_BLE.shape[-1],), 7.0)


def test_the_text_encoder_says_what_stands_for_no_text():
    module = DiffusionModule(net=Recorder(), text_encoder=Sevens(), conditioning=Conditioning(text_dropout=1.0))
    module.loss(latents_batch())
    assert module.net.seen["text"].eq(7).all()
    module.generate("a cat", num_frames=1, height=2, width=2, steps=1, guidance=1.0)
    assert module.net.seen["text"].shape == (1, 16, 64) and module.net.seen["text"].eq(7).all()


@pytest.mark.parametrize("objective", [EDM(), RectifiedFlow()], ids=["edm", "flow"])
def test_any_frames_can_be_given_in_generation(objective):
    module, given = DiffusionModule(net=Recorder(), objective=objective), torch.tensor([[0, 1, 0], [1, 0, 1]]).bool()
    inputs = module.model_inputs(latents_batch())._replace(given=given)
    latents = module.generate_latents(inputs, steps=3)
    assert torch.equal(torch.isclose(latents, inputs.latents).all((1, 3, 4)), given)
    hidden = inputs._replace(latents=inputs.latents * given[:, None, :, None, None])
    assert torch.equal(module.generate_latents(hidden, steps=3), latents)
