"""Our network against diffusers', with the same weights."""

import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.networks import CosmosDiT
from tests import tiny_models
from tests.tiny_models import ARCHITECTURE, TEXT_WIDTH, WIDE_TEXT_WIDTH, call_diffusers, without_torchvision


@pytest.mark.parametrize("per_frame", [True, False])
@pytest.mark.parametrize(
    ("predict2_5", "changes"),
    [(False, {}), (True, {}), (False, {"attention_head_dim": 128, "rope_scale": (20 / 24, 2.0, 1.5)})],
)
def test_outputs_and_gradients_match_diffusers(predict2_5, changes, per_frame):
    theirs = without_torchvision(tiny_models.transformer(predict2_5=predict2_5, **changes))
    ours = CosmosDiT(**{**ARCHITECTURE, **changes}, crossattn_proj_in_channels=WIDE_TEXT_WIDTH if predict2_5 else None)
    ours.load_state_dict(theirs.state_dict())
    inputs = tiny_models.inputs(WIDE_TEXT_WIDTH if predict2_5 else TEXT_WIDTH)
    if not per_frame:
        inputs["timestep"] = inputs["timestep"][:, 0]
    leaves = {name: inputs[name].requires_grad_() for name in ("x_BCTHW", "text_BLE")}

    def gradients(net, output):
        tensors = {**leaves, **dict(net.named_parameters())}
        found = torch.autograd.grad((output - leaves["x_BCTHW"].detach()).square().mean(), list(tensors.values()))
        return dict(zip(tensors, found, strict=True))

    expected, output = call_diffusers(theirs, **inputs), ours(**inputs)
    assert expected.std() > 0.5
    assert_close(output, expected, atol=1e-4, rtol=0)
    found = gradients(ours, output)
    for name, gradient in gradients(theirs, expected).items():
        assert (found[name] - gradient).abs().max() < 1e-4 * gradient.abs().max(), name


@pytest.mark.parametrize(
    ("architecture", "count"),
    [
        ({}, 1_956_413_440),
        ({"num_attention_heads": 40, "num_layers": 36}, 14_265_285_632),
        ({"crossattn_proj_in_channels": 100_352}, 2_059_174_912),
    ],
)
def test_released_sizes_have_their_parameter_counts(architecture, count):
    assert sum(parameter.numel() for parameter in CosmosDiT(**architecture, meta_init=True).parameters()) == count
