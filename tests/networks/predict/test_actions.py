"""The action layers, against diffusers' transformer with two MLPs hooked onto its time embedding."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lightning_cosmos import InputError
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.runs import export_run
from tests import tiny_models
from tests.tiny_models import call_diffusers, inputs, without_torchvision

WIDTH, ROPE = 32, {"rope_scale": (1.0, 3.0, 3.0)}
ACTIONS = {"frame": (8, 7), "chunk": (12, 7)}  # for the 3 latent frames of `inputs`


def action_layers(numbers, seed=5):
    layers = nn.ModuleDict()
    for name, outputs in (("action_embedder_B_D", WIDTH), ("action_embedder_B_3D", 3 * WIDTH)):
        layers[name] = nn.ModuleDict({"fc1": nn.Linear(numbers, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, outputs)})
    return tiny_models.randomise(layers, seed)


def write_action_model(file, form, predict2_5=False):
    """As NVIDIA's files: returns the transformer and its action layers."""
    model, layers = tiny_models.transformer(predict2_5=predict2_5), action_layers({"frame": 28, "chunk": 84}[form])
    torch.save({**tiny_models.native_state(model), **layers.state_dict(prefix="net.")}, file)
    return model, layers


def hook_on(model, layers, form, actions, given):
    def term(name):
        rows = []
        for own, is_given in zip(actions, given, strict=True):
            for frame in range(len(is_given)):
                numbers = own if form == "chunk" else own[4 * max(frame - 1, 0) :][:4]
                hidden = nn.functional.gelu(layers[name].fc1(numbers.flatten()), approximate="tanh")
                rows.append(layers[name].fc2(hidden) * bool(form == "chunk" or (frame and not is_given[frame])))
        return torch.stack(rows)

    model.time_embed.norm.register_forward_pre_hook(lambda _, args: args[0] + term("action_embedder_B_D"))
    model.time_embed.t_embedder.register_forward_hook(lambda _, args, output: output + term("action_embedder_B_3D"))


@pytest.mark.parametrize("form", ACTIONS)
def test_nvidias_files_load_in_their_form_with_its_outputs_and_gradients(tmp_path, form):
    model, layers = write_action_model(tmp_path / "model.pt", form)
    net = CosmosDiT.from_pretrained(tmp_path / "model.pt", **ROPE)
    arguments, actions = inputs(), torch.randn(2, *ACTIONS[form], generator=torch.Generator().manual_seed(0))
    arguments["condition_mask"] = torch.tensor([[True, True, False], [False, False, False]])
    hook_on(without_torchvision(model), layers, form, actions, arguments["condition_mask"])
    ours, theirs = net(**arguments, actions=actions), call_diffusers(model, **arguments)
    assert_close(ours, theirs, atol=2e-5, rtol=0)
    (ours.square().mean() + theirs.square().mean()).backward()
    for name, weight in [*layers.named_parameters(), *model.time_embed.named_parameters("time_embed")]:
        assert_close(net.get_parameter(name).grad, weight.grad, atol=1e-4 * weight.grad.abs().max().item(), rtol=0)
    for wrong, message in ((None, "got none"), (actions[:, 1:], "numbers a clip")):
        with pytest.raises(InputError, match=message):
            net(**arguments, actions=wrong)


@pytest.mark.parametrize("form", ACTIONS)
@pytest.mark.parametrize("when", ["with the network", "afterwards"])
def test_a_base_with_fresh_layers_starts_at_its_own_outputs_and_learns(tmp_path, form, when):
    tiny_models.transformer().save_pretrained(tmp_path)
    base, actions = CosmosDiT.from_pretrained(tmp_path), 50 * torch.randn(2, 8, 4)  # as many numbers as the width
    if when == "afterwards":
        (net := CosmosDiT.from_pretrained(tmp_path)).take_actions(32, 2, form)
    else:
        net = CosmosDiT.from_pretrained(tmp_path, action_inputs=32 if form == "chunk" else 16, action_form=form)
    assert torch.equal(output := net(**inputs(), actions=actions), base(**inputs()))
    output.square().mean().backward()
    assert net.action_embedder_B_D.fc2.weight.grad.any() and net.action_embedder_B_3D.fc2.weight.grad.any()


def test_another_robots_layers_start_afresh_and_half_of_them_is_refused(tmp_path, caplog):
    model, _ = write_action_model(file := tmp_path / "model.pt", "chunk")
    net = CosmosDiT.from_pretrained(file, action_inputs=6, action_form="frame", **ROPE)
    assert "take 84 numbers for each chunk" in caplog.text
    expected = call_diffusers(without_torchvision(model), **inputs())
    assert_close(net(**inputs(), actions=torch.ones(2, 4, 3)), expected, atol=2e-5, rtol=0)
    torch.save({k: v for k, v in torch.load(file, weights_only=False).items() if "3D.fc2" not in k}, file)
    with pytest.raises(InputError, match="lack action_embedder_B_3D.fc2"):
        CosmosDiT.from_pretrained(file, **ROPE)


def test_exports_keep_the_layers_under_nvidias_names_and_record_their_form(tmp_path, caplog):
    net = CosmosDiT(**tiny_models.ARCHITECTURE, action_inputs=28, action_form="chunk")  # the width of the other form
    tiny_models.randomise(net, 0).write_weights(net.state_dict(), "nvidia", str(tmp_path / "model.pt"))
    folder = export_run(tmp_path / "model.pt", tmp_path / "folder")
    assert "diffusers has no action layers" in caplog.text
    names = action_layers(28).state_dict().keys()
    assert {f"net.{name}" for name in names} < torch.load(tmp_path / "model.pt").keys()
    assert names < load_file(f"{folder}/diffusion_pytorch_model.safetensors").keys()
    again = CosmosDiT.from_pretrained(folder)
    assert again.config == net.config
    assert_close(again.state_dict(), net.state_dict(), rtol=0, atol=0)
