"""What `DiffusionModule.loss` shows the network."""

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.modules import DiffusionModule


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
