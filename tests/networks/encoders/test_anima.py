"""Anima's text is diffusers', and its single files give what its pipeline gives."""

import re
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKLQwenImage
from diffusers.modular_pipelines.anima.encoders import AnimaTextEncoderStep
from safetensors.torch import save_file
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, released_module
from lightning_cosmos.networks import AnimaTextEncoder, T5TextEncoder, WanTokenizer
from tests import tiny_models

CPU = torch.device("cpu")
CAPTIONS = ["1girl, solo, red_hair", "", " two\nlines, 猫 ", "longer than it keeps " * 40]
_WAN_SPELLING = [
    (r"^(\w+)\.conv_in", r"\1.conv1"),
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    (r"down_blocks", "downsamples"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda match: f"upsamples.{4 * int(match[1]) + int(match[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda match: f"upsamples.{4 * int(match[1]) + 3}"),
    *((rf"(?<=\d\.){name}", f"residual.{n}") for name, n in {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}.items()),
    (r"conv_shortcut", "shortcut"),
]


@pytest.fixture(scope="module")
def parts():
    return tiny_models.anima() | {
        "vae": tiny_models.vae(kind="AutoencoderKLQwenImage", base_dim=4, dim_mult=[1, 2, 4, 4], num_res_blocks=2)
    }


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, parts):
    return str(tiny_models.write_parts(tmp_path_factory.mktemp("anima"), parts))


def write_network(file, parts, prefix="net.", adapter=None):
    state = {k: v for k, v in tiny_models.native_state(parts["transformer"], prefix).items() if torch.is_tensor(v)}
    state |= {f"{prefix}llm_adapter.{k}": v for k, v in (adapter or parts["text_conditioner"]).state_dict().items()}
    save_file(state, file)
    return str(file)


def write_vae(file, vae):
    state = {}
    for name, tensor in vae.state_dict().items():
        for pattern, replacement in _WAN_SPELLING:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    save_file(state, file) if file.suffix == ".safetensors" else torch.save(state, file)
    return str(file)


@torch.no_grad()
def expected(parts, caption):
    text = AnimaTextEncoderStep.encode_prompt(SimpleNamespace(**parts), caption, device=CPU, dtype=torch.float32)
    masks = {"source_attention_mask": text["qwen_attention_mask"], "target_attention_mask": text["t5_attention_mask"]}
    return parts["text_conditioner"](text["qwen_prompt_embeds"], text["t5_input_ids"], **masks)


def test_embeddings_are_those_of_diffusers(parts, pipeline):
    encoder = AnimaTextEncoder(source=pipeline)
    theirs = torch.cat([expected(parts, caption) for caption in CAPTIONS])
    assert_close(encoder.encode(CAPTIONS, CPU), theirs, atol=1e-5, rtol=0)
    assert_close(encoder.no_text(theirs), theirs[1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("prefix", "vae_file"), [("net.", "vae.safetensors"), ("model.diffusion_model.", "vae.pth")])
def test_three_single_files_draw_what_the_pipeline_draws(tmp_path, parts, pipeline, prefix, vae_file):
    qwen3 = tmp_path / "qwen3.safetensors"
    save_file({f"model.{name}": tensor for name, tensor in parts["text_encoder"].state_dict().items()}, qwen3)
    single = released_module(
        write_network(tmp_path / "anima.safetensors", parts, prefix),
        tokenizer=WanTokenizer(source=write_vae(tmp_path / vae_file, parts["vae"])),
        text_encoder=AnimaTextEncoder(source=str(qwen3), vocabularies=pipeline),
    )
    options = {"height": 32, "width": 32, "steps": 3, "guidance": None}
    drawn = single.generate(CAPTIONS[0], **options)
    assert torch.equal(drawn, released_module(pipeline).generate(CAPTIONS[0], **options))
    assert single.objective.sample_as == "Anima" and drawn.float().std() > 1


def test_the_vae_encodes_as_qwen_images_does(pipeline):
    theirs = AutoencoderKLQwenImage.from_pretrained(pipeline, subfolder="vae")
    pixels = torch.randint(256, (1, 3, 1, 32, 48), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    mean, std = (torch.tensor(theirs.config[name]).view(16, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    latents = (theirs.encode(pixels / 127.5 - 1).latent_dist.mode() - mean) / std
    assert_close(WanTokenizer(source=pipeline).encode(pixels), latents, atol=1e-5, rtol=0)


def test_a_fine_tuned_file_brings_its_own_adapter(tmp_path, parts, pipeline):
    adapter = tiny_models.anima(seed=1)["text_conditioner"]
    file = write_network(tmp_path / "tuned.safetensors", parts, adapter=adapter)
    module = DiffusionModule(pretrained=file, text_encoder=AnimaTextEncoder(source=pipeline))
    text = module.text_encoder.encode(CAPTIONS[:1], CPU)
    assert_close(text, expected(parts | {"text_conditioner": adapter}, CAPTIONS[0]), atol=1e-5, rtol=0)
    assert module.text_encoder.fingerprint() != AnimaTextEncoder(source=pipeline).fingerprint()


def test_parts_that_do_not_belong_together_are_refused(tmp_path, parts, pipeline):
    file = write_network(tmp_path / "anima.safetensors", parts)
    with pytest.raises(InputError, match="takes no T5 text. Use --config anima_lora"):
        DiffusionModule(pretrained=file, text_encoder=T5TextEncoder(source=pipeline)).embed("a cat")
    with pytest.raises(InputError, match="holds no text_encoder.*--model.text_encoder.source"):
        AnimaTextEncoder(source=file).encode(["a cat"], CPU)
    with pytest.raises(InputError, match="holds no text adapter.*--model.text_encoder.adapter"):
        AnimaTextEncoder(source=f"{pipeline}/text_encoder").encode(["a cat"], CPU)
    with pytest.raises(InputError, match="Anima makes images only, not 5 frames"):
        released_module(pipeline).generate("a cat", num_frames=5)
