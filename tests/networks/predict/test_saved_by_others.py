"""Weights as other programs leave them load as the clean ones do, or the refusal names the true cause."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import CosmosDiT, T5TextEncoder, WanTokenizer
from tests import tiny_models
from tests.tiny_models import native_state, transformer, write_pipeline

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16\n"
CPU = torch.device("cpu")


def load(source, **options):
    return CosmosDiT.from_pretrained(source, rope_scale=(1, 3, 3), **options)


def saved(state, file):
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    save_file(tensors, file) if file.suffix == ".safetensors" else torch.save(state, file)
    return file


def assert_same_weights(net, model, tolerance=0):
    assert_close(dict(net.state_dict()), dict(model.state_dict()), atol=tolerance, rtol=0)


def with_peft(name="default", **options):
    torch.manual_seed(0)
    options = {"target_modules": ["to_q", "to_out.0", "ff.net.2", "linear_2"], **options}
    return peft.get_peft_model(
        transformer(), peft.LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, **options), name
    )


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.", "net._orig_mod.", "module.net.", "model.diffusion_model.", "diffusion_model.", "dit."]
)
def test_a_prefix_is_no_obstacle(tmp_path, prefix, suffix):
    model = transformer()
    for number, state in enumerate((native_state(model, prefix), model.state_dict(prefix=prefix))):
        beside = {} if prefix in ("", "_orig_mod.") else {"vae.weight": torch.ones(1)}
        assert_same_weights(load(saved(state | beside, tmp_path / f"{number}{suffix}")), model)


@pytest.mark.parametrize("holder", ["model", "state_dict", "module"])
def test_a_nested_state_dict_with_compiled_and_recomputed_blocks(tmp_path, holder):
    wrapped = "blocks.1._orig_mod._checkpoint_wrapped_module."
    state = {name.replace("blocks.1.", wrapped): value for name, value in native_state(transformer()).items()}
    assert_same_weights(load(saved({holder: state, "step": 7}, tmp_path / "model.pt")), transformer())


def test_of_two_networks_only_an_ema_is_chosen(tmp_path):
    plain, other = native_state(transformer(0), "student."), transformer(1)
    file = saved(plain | native_state(other, "ema_model."), tmp_path / "a.pt")
    assert_same_weights(load(file), other)
    assert_same_weights(load(file, ema=False), transformer(0))
    with pytest.raises(InputError, match="several networks, under student., teacher."):
        load(saved(plain | native_state(other, "teacher."), tmp_path / "b.pt"))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("options", [{}, {"name": "mine"}, {"modules_to_save": ["proj_out"]}], ids=str)
def test_peft_adapters_are_merged_as_peft_merges_them(tmp_path, native, options):
    model = with_peft(**options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * parameter.requires_grad
    file = saved(native_state(model.base_model.model) if native else model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(InputError, match="LoRA adapters of rank 2.*--model.pretrained_lora_alpha"):
        load(file)
    if not options:
        assert_same_weights(load(file, lora_alpha=0), transformer())
    assert_same_weights(load(file, lora_alpha=6), model.merge_and_unload(), 1e-6)


def test_a_file_that_records_each_layers_alpha_needs_none(tmp_path):
    model = with_peft(alpha_pattern={"to_q": 1})
    state = {name: tensor.clone() for name, tensor in model.base_model.model.state_dict().items()}
    for layer in [name.removesuffix(".base_layer.weight") for name in state if ".base_layer." in name]:
        state[f"{layer}.alpha"] = torch.tensor(1.0 if layer.endswith("to_q") else 6.0)
    assert_same_weights(load(saved(state, tmp_path / "model.safetensors")), model.merge_and_unload(), 1e-6)


def test_adapters_that_cannot_be_merged_are_named(tmp_path):
    two, lacking = with_peft(), with_peft().state_dict()
    two.add_adapter("second", peft.LoraConfig(target_modules=["to_k"]))
    del lacking["base_model.model.transformer_blocks.1.attn1.to_q.lora_B.default.weight"]
    for state, message in [
        (two.state_dict(), r"several LoRA adapters \(default, second\)"),
        (with_peft(use_dora=True).state_dict(), "holds DoRA adapters"),
        (lacking, "adapter of transformer_blocks.1.attn1.to_q .* lacks a tensor"),
        (peft.get_peft_model_state_dict(with_peft()), "holds only LoRA adapters"),
    ]:
        with pytest.raises(InputError, match=message):
            load(saved(state, tmp_path / "model.pt"), lora_alpha=6)
    with_peft().save_pretrained(tmp_path / "adapters")
    with pytest.raises(InputError, match="holds only LoRA adapters"):
        load(tmp_path / "adapters")


@pytest.mark.parametrize(
    "options",
    [{"variant": "fp16"}, {"variant": "bf16", "max_shard_size": "40KB"}, {"safe_serialization": False}],
    ids=str,
)
def test_a_folder_with_only_a_variant(tmp_path, options):
    transformer().save_pretrained(tmp_path, **options)
    assert_same_weights(load(tmp_path), transformer())


def test_of_several_variants_the_plain_or_the_named_one_is_taken(tmp_path):
    for seed, variant in enumerate(("fp16", "bf16")):
        transformer(seed).save_pretrained(tmp_path, variant=variant)
    with pytest.raises(InputError, match="several variants"):
        load(tmp_path)
    assert_same_weights(load(tmp_path / "diffusion_pytorch_model.bf16.safetensors"), transformer(1))
    transformer(2).save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), transformer(2))


def test_encoders_with_only_a_variant(tmp_path):
    (vae := tiny_models.vae()).save_pretrained(tmp_path / "vae", variant="fp16")
    encoder, tokenizer = tiny_models.t5()
    encoder.save_pretrained(tmp_path / "text_encoder", variant="fp16")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert_same_weights(WanTokenizer(source=str(tmp_path), dtype="float32").model(CPU), vae)
    assert_same_weights(T5TextEncoder(source=str(tmp_path), dtype="float32").model(CPU), encoder)


def test_a_git_lfs_pointer_is_named_wherever_it_stands(tmp_path):
    whole = write_pipeline(tmp_path / "whole", sharded=True)
    for part, pattern, read in [
        ("transformer", "*00002-of*", load),
        ("vae", "*.safetensors", lambda folder: WanTokenizer(source=str(folder)).model(CPU)),
        ("text_encoder", "*.safetensors", lambda folder: T5TextEncoder(source=str(folder)).model(CPU)),
    ]:
        folder = shutil.copytree(whole, tmp_path / part)
        (file := next((folder / part).glob(pattern))).write_text(POINTER)
        with pytest.raises(InputError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
            read(folder)
    for file in (tmp_path / "model.pt", tmp_path / "model.safetensors"):
        file.write_text(POINTER)
        with pytest.raises(InputError, match=f"{file} is a Git LFS pointer"):
            load(file)
