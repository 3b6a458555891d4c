"""A policy's last block skips the frames that are always given."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_cosmos.networks import CosmosDiT
from tests.modules.test_policy import batch_for, policy
from tests.tiny_models import randomise


def step(patch=None, **options):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 4}
    module = policy(net=CosmosDiT(in_channels=4, out_channels=3, num_layers=2, **sizes), **options)
    module.configure_model()
    randomise(module, 0).train()
    if patch:
        setattr(module, patch, getattr(module, patch))
    batch = batch_for(module) | {"t5_text_embeddings": torch.ones(3, 5, 16)}
    with FlopCounterMode(display=False) as counter, module.net.taking(module._training_shortcuts()):
        scores = module.loss(batch)
        scores["loss"].backward()
    return scores, [weight.grad for weight in module.parameters()], counter.get_total_flops()


@pytest.mark.parametrize("options", [{}, {"mask_loss_for_action_future_state_prediction": True}])
def test_it_does_less_work_for_the_same_scores_and_gradients(options):
    *expected, plain = step(**options)
    *found, fast = step(cuda_graphs=True, **options)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert fast < 0.9 * plain


@pytest.mark.parametrize("patch", ["loss", "model_inputs"])
def test_a_users_own_loss_gets_every_frame(patch):
    assert step(patch, cuda_graphs=True)[2] == step()[2]
