"""Tiny random models in the layouts of the released ones, written by diffusers and transformers themselves."""

import io
import re
import string

import torch

TEXT_WIDTH = 16
WIDE_TEXT_WIDTH = 3 * 28
ARCHITECTURE = {
    "in_channels": 17,
    "out_channels": 16,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 2,
    "mlp_ratio": 2.0,
    "text_embed_dim": TEXT_WIDTH,
    "adaln_lora_dim": 4,
    "max_size": (8, 16, 16),
    "patch_size": (1, 2, 2),
    "rope_scale": (1.0, 3.0, 3.0),
}
TEXT2IMAGE = {"in_channels": 16, "rope_scale": (1.0, 4.0, 4.0)}
PROJECTION = {
    "use_crossattn_projection": True,
    "crossattn_proj_in_channels": WIDE_TEXT_WIDTH,
    "encoder_hidden_states_channels": TEXT_WIDTH,
}


@torch.no_grad()
def randomise(model, seed):
    """Every tensor matters to the output: none is zero or one, and each layer keeps its input's scale."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.squeeze().ndim == 1
        parameter.copy_(1 + 0.2 * values if is_gain else values * parameter[0].numel() ** -0.5)
    return model.eval()


def transformer(seed=0, *, predict2_5=False, **changes):
    from diffusers import CosmosTransformer3DModel

    settings = {**ARCHITECTURE, **(PROJECTION if predict2_5 else {}), **changes}
    return randomise(CosmosTransformer3DModel(**settings, extra_pos_embed_type=None), seed)


def without_torchvision(model):
    """diffusers resizes the padding mask with torchvision. Hand it the mask as one more condition channel instead."""

    def join_masks(module, args, kwargs):
        like, mask, padding = kwargs["hidden_states"][:, :1], kwargs.get("condition_mask"), kwargs["padding_mask"]
        step = padding.shape[-1] // like.shape[-1]
        padding = padding[:, :, None, ::step, ::step].expand_as(like)
        return args, {**kwargs, "condition_mask": padding if mask is None else torch.cat([mask, padding], 1)}

    model.register_to_config(concat_padding_mask=False)
    model.register_forward_pre_hook(join_masks, with_kwargs=True)
    return model


def inputs(text_width=TEXT_WIDTH):
    """Arguments for our network, with a timestep for each frame and both masks in use."""
    generator = torch.Generator().manual_seed(1)
    return {
        "x_BCTHW": torch.randn(2, 16, 3, 4, 6, generator=generator),
        "timestep": torch.rand(2, 3, generator=generator),
        "text_BLE": torch.randn(2, 5, text_width, generator=generator),
        "condition_mask": torch.tensor([[True, False, False], [False, True, True]]),
        "padding_mask": torch.rand(2, 1, 32, 48, generator=generator).round(),
    }


def call_diffusers(model, x_BCTHW, timestep, text_BLE, condition_mask, padding_mask):
    return model(
        hidden_states=x_BCTHW,
        timestep=timestep if timestep.ndim == 1 else timestep[:, None, :, None, None],
        encoder_hidden_states=text_BLE,
        condition_mask=condition_mask[:, None, :, None, None].float().expand_as(x_BCTHW[:, :1]),
        padding_mask=padding_mask,
    ).sample


def vae(seed=0, kind="AutoencoderKLWan", **changes):
    import diffusers

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        settings = {"base_dim": 8, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, **changes}
        return getattr(diffusers, kind)(**settings).eval()


def t5():
    """An encoder, and a tokenizer that spells words out."""
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits]
    config = T5Config(vocab_size=len(pieces), d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    return randomise(T5EncoderModel(config), 0), tokenizer


def qwen_tokenizer():
    """Qwen's, with a token for each byte, and a chat template that writes what Qwen2.5-VL's does for text."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    template = (
        "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
        "{% for part in turn.content %}{{ part.text }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    )
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[], extra_special_tokens=pieces[-2:], chat_template=template)


_QWEN = {"vocab_size": 259, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_QWEN |= {"bos_token_id": None, "eos_token_id": None}


def reason1():
    """The whole model, with its vision tower and head, and its tokenizer."""
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [3, 2, 2]}
    text = {**_QWEN, "hidden_size": 28, "num_hidden_layers": 3, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 28}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return randomise(Qwen2_5_VLForConditionalGeneration(config), 0), qwen_tokenizer()


def anima(seed=0):
    """The parts of its pipeline, by the names of their folders."""
    from diffusers import AnimaTextConditioner
    from transformers import Qwen3Config, Qwen3Model

    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = Qwen3Config(**_QWEN, hidden_size=24, head_dim=8, num_hidden_layers=2, rope_parameters=rope)
    adapter = AnimaTextConditioner(24, TEXT_WIDTH, TEXT_WIDTH, 2, num_attention_heads=2, target_vocab_size=70)
    return {
        "transformer": transformer(seed, **TEXT2IMAGE),
        "text_encoder": randomise(Qwen3Model(config), 0),
        "text_conditioner": randomise(adapter, seed),
        "tokenizer": qwen_tokenizer(),
        "t5_tokenizer": t5()[1],
        "vae": vae(kind="AutoencoderKLQwenImage"),
    }


def parts_of(family, seed=0):
    """Those of the pipeline of Text2Image, Video2World, Predict2.5 or Anima."""
    if family == "Anima":
        return anima(seed)
    encoder, tokenizer = reason1() if family == "Predict2.5" else t5()
    network = transformer(seed, predict2_5=family == "Predict2.5", **(TEXT2IMAGE if family == "Text2Image" else {}))
    return {"transformer": network, "text_encoder": encoder, "tokenizer": tokenizer, "vae": vae()}


def write_parts(folder, parts):
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    return folder


def write_pipeline(folder, seed=0, *, predict2_5=False, sharded=False):
    """A diffusers pipeline folder. Predict2.5's is without its text encoder; `parts_of` has the whole."""
    transformer(seed, predict2_5=predict2_5).save_pretrained(
        folder / "transformer", max_shard_size="40KB" if sharded else "1GB"
    )
    vae().save_pretrained(folder / "vae")
    if not predict2_5:
        encoder, tokenizer = t5()
        encoder.save_pretrained(folder / "text_encoder")
        tokenizer.save_pretrained(folder / "tokenizer")
    return folder


_NATIVE_SPELLING = [
    (r"^transformer_blocks", "blocks"),
    (r"^patch_embed\.proj", "x_embedder.proj.1"),
    (r"^time_embed\.t_embedder", "t_embedder.1"),
    (r"^time_embed\.norm", "t_embedding_norm"),
    (r"^norm_out\.linear_", "final_layer.adaln_modulation."),
    (r"^proj_out", "final_layer.linear"),
    (r"norm1\.linear_", "adaln_modulation_self_attn."),
    (r"norm2\.linear_", "adaln_modulation_cross_attn."),
    (r"norm3\.linear_", "adaln_modulation_mlp."),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_([qkv])\.", r"\1_proj."),
    (r"norm_([qk])\.", r"\1_norm."),
    (r"to_out\.0", "output_proj"),
    (r"ff\.net\.0\.proj", "mlp.layer1"),
    (r"ff\.net\.2", "mlp.layer2"),
]


def native_state(model, prefix="net."):
    """NVIDIA's layout, with the entries that are not weights."""
    state = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _NATIVE_SPELLING:
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    counters = ("video_sample_counter", "image_sample_counter", "iteration", "train_in_hours")
    state |= {f"accum_{name}": torch.tensor(7) for name in counters}
    state |= {f"pos_embedder.{name}": torch.arange(4.0) for name in ("seq", "dim_spatial_range", "dim_temporal_range")}
    state["blocks.0.self_attn.q_norm._extra_state"] = io.BytesIO(b"state")
    state["t_embedding_norm._extra_state"] = None
    return {prefix + name: value for name, value in state.items()}


def write_native(file, plain, averaged=None):
    torch.save({**native_state(plain), **(native_state(averaged, "net_ema.") if averaged else {})}, file)
    return file
