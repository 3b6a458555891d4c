"""Tiny random Cosmos 3 models, written and called by diffusers itself."""

import json

import torch

from tests.tiny_models import qwen_tokenizer, randomise

CHANNELS, ACTION_DIM = 4, 8
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "rope_axes_dim": [4, 2, 2]}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "latent_channel": CHANNELS, "action_dim": ACTION_DIM}
KINDS = {
    "edge": {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True},
    "nano": {"sound_gen": True, "sound_dim": 4},
}
KINDS["edge"] |= {"rope_theta": 1e8, "rms_norm_eps": 1e-5}
_CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' + turn.content }}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def transformer(kind="edge", seed=0, **changes):
    from diffusers import Cosmos3OmniTransformer

    settings = {**SIZES, **KINDS[kind], "vocab_size": 260, "patch_latent_dim": 4 * CHANNELS, "action_gen": True}
    return randomise(Cosmos3OmniTransformer(**settings | changes), seed)


def vae(**changes):
    """Wan2.2's layout."""
    from diffusers import AutoencoderKLWan

    settings = {"base_dim": 4, "decoder_base_dim": 8, "z_dim": CHANNELS, "num_res_blocks": 1, "is_residual": True}
    settings |= {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    settings |= {"latents_mean": [0.5, 1.0, 1.5, 1.0], "latents_std": [1.5, 0.5, 1.0, 2.0]}
    model = randomise(AutoencoderKLWan(**settings | changes), 0).requires_grad_(False)
    model.decoder.conv_out.weight.mul_(0.5)  # or most pixels would be clipped
    model.decoder.conv_out.bias.zero_()
    return model


def tokenizer():
    """With a token for each byte."""
    bytewise = qwen_tokenizer()
    bytewise.add_tokens(["<|vision_start|>"], special_tokens=True)
    bytewise.chat_template = _CHAT
    return bytewise


def pipeline(kind="edge", seed=0, system_prompt=False, **changes):
    from diffusers import Cosmos3OmniPipeline, UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=10.0)
    options = {"default_use_system_prompt": system_prompt, "use_native_flow_schedule": True}
    parts = transformer(kind, seed, **changes), tokenizer(), vae(), scheduler
    return Cosmos3OmniPipeline(*parts, enable_safety_checker=False, **options)


def write_pipeline(folder, kind="edge", dtype=torch.float32, **options):
    """In shards, with the files that the released folders have beside diffusers' own."""
    pipe = pipeline(kind, **options)
    pipe.transformer.to(dtype)
    pipe.save_pretrained(folder, max_shard_size="60KB")
    index = json.loads(next((folder / "transformer").glob("*.index.json")).read_text())
    index["weight_map"] = {name: f"transformer/{shard}" for name, shard in index["weight_map"].items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text('{"model_type": "cosmos3_omni"}')
    (folder / "vision_encoder").mkdir()
    (folder / "vision_encoder/model.safetensors").write_bytes(b"never read")
    return folder


def call_diffusers(pipe, ids, x_CTHW, sigma, given_T, fps, actions=None, given_K=None, domain=None, state_rows=0):
    """One sample through the transformer, packed by the pipeline. Returns the velocities of latents and actions."""
    from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import get_3d_mrope_ids_vae_tokens

    text = pipe._prepare_text_segment(ids, "cpu")
    start, length = text["vision_start_temporal_offset"], len(ids)
    parts = pipe._prepare_vision_segment(x_CTHW[None], False, start, fps, length, "cpu", _places(given_T))
    parts |= {"vision_tokens": [x_CTHW[None]]}
    parts |= {"vision_timesteps": torch.full([parts.pop("num_noisy_vision_tokens")], 1000 * sigma)}
    length += parts.pop("num_vision_tokens")
    places = [text["text_mrope_ids"], parts.pop("vision_mrope_ids")]
    if actions is not None:
        parts |= pipe._prepare_action_segment(actions, _places(given_K), start, fps, length, "cpu")
        parts |= {"action_tokens": [actions], "action_domain_ids": [domain]}
        parts |= {"action_timesteps": torch.full([parts.pop("num_noisy_action_tokens")], 1000 * sigma)}
        length += parts.pop("action_len")
        places.append(parts.pop("action_mrope_ids"))
        if state_rows:  # the pipeline has none
            rates = {"fps": fps, "temporal_compression_factor": 1, "base_temporal_compression_factor": 4}
            places[-1] = get_3d_mrope_ids_vae_tokens(len(actions), 1, 1, start, **rates)[0]
    output = pipe.transformer(text["input_ids"], text["text_indexes"], torch.cat(places, 1), len(ids), length, **parts)
    return output.sample[0][0], None if actions is None else output.action[0]


def _places(mask):
    return mask.nonzero().flatten().tolist()
