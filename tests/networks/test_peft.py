"""peft's adapters do in our network what they do in diffusers'."""

import functools

import peft
import pytest
import torch
from torch.testing import assert_close

from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, export_run
from lightning_cosmos.networks import CosmosDiT
from tests.tiny_models import ARCHITECTURE, call_diffusers, inputs, transformer, without_torchvision
from tests.toy import Batches, make_trainer

LORA = functools.partial(peft.LoraConfig, r=2, lora_alpha=5, init_lora_weights=False)
CONFIGS = {
    "attention": LORA(target_modules=["to_q", "to_v", "to_out.0"]),
    "all-linear": LORA(target_modules="all-linear"),
    "dora": LORA(target_modules=["to_k", "net.2", "norm2.linear_1"], use_dora=True),
    "whole layers": LORA(target_modules=["to_k"], modules_to_save=["to_v", "norm_q", "proj_out"]),
    "ia3": peft.IA3Config(target_modules=["to_v", "net.2"], feedforward_modules=["net.2"], init_ia3_weights=False),
}


def ours():
    net = CosmosDiT(**ARCHITECTURE)
    net.load_state_dict(transformer().state_dict())
    return net


@pytest.mark.parametrize("name", CONFIGS)
def test_outputs_and_gradients_are_those_of_diffusers(name):
    net, theirs = (peft.get_peft_model(each, CONFIGS[name]) for each in (ours(), without_torchvision(transformer())))
    net.load_state_dict(theirs.state_dict())
    actual, expected = net(**inputs()), call_diffusers(theirs, **inputs())
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    (actual.square().mean() + expected.square().mean()).backward()
    gradients = ({k: p.grad for k, p in each.named_parameters() if p.requires_grad} for each in (net, theirs))
    assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with net.disable_adapter():
        assert_close(net(**inputs()), plain := ours()(**inputs()))
    assert (actual - plain).abs().max() > 0.1
    assert_close(net.merge_and_unload()(**inputs()), actual, rtol=1e-4, atol=1e-4)


def test_injected_adapters_train_and_are_saved_but_not_exported(tmp_path):
    net = peft.inject_adapter_in_model(CONFIGS["attention"], ours())
    before = {name: tensor.clone() for name, tensor in net.state_dict(prefix="net.").items()}
    batch = {"video": inputs()["x_BCTHW"], "t5_text_embeddings": inputs()["text_BLE"]}
    trainer = make_trainer(Checkpointer(), max_steps=2, default_root_dir=tmp_path)
    trainer.fit(DiffusionModule(net=net, activation_checkpointing=True), Batches([batch] * 2))
    stored = load_checkpoint(tmp_path)["state_dict"]
    assert {k for k in before if not torch.equal(before[k], stored[k])} == {k for k in before if ".lora_" in k}
    with pytest.raises(InputError, match="has peft's adapters"):
        export_run(tmp_path, tmp_path / "out")


def test_injecting_before_the_weights_are_loaded_is_refused(tmp_path):
    transformer().save_pretrained(tmp_path)
    module = DiffusionModule(pretrained=tmp_path)
    peft.inject_adapter_in_model(CONFIGS["attention"], module.net)
    with pytest.raises(InputError, match="peft's adapters.*from_pretrained"):
        module.configure_model()
