"""Reading a Cosmos 3 folder. Its `transformer` has both towers, and each of our parts takes its own tensors."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_cosmos.errors import InputError, explained, require
from lightning_cosmos.networks import sources, state_dicts, weight_files
from lightning_cosmos.storage.redaction import redact

CLASS_NAME = "Cosmos3OmniTransformer"
PIPELINE_FILE, SYSTEM_PROMPT_KEY = "model_index.json", "default_use_system_prompt"
PREDICTION_KEY = "_cosmos_prediction"  # in an export's config.json, unless it is the velocity
# What diffusers takes for a setting that a config.json leaves out. They are Nano's.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "qk_norm_for_text": True,
    "use_und_k_norm_for_gen": False,
    "latent_channel": 48,
    "latent_patch_size": 2,
    "rope_theta": 5e6,
    "rope_axes_dim": (24, 20, 20),
    "base_fps": 24,
    "enable_fps_modulation": True,
    "unified_3d_mrope_reset_spatial_ids": True,
    "unified_3d_mrope_temporal_modality_margin": 15000,
    "timestep_scale": 0.001,
    "action_dim": 64,
    "num_embodiment_domains": 32,
}
OF_THE_ACTIONS = ("action_proj_in.", "action_proj_out.", "action_modality_embed")
_OF_THE_TEXT_TOWER = re.compile(
    r"embed_tokens\.|layers\.\d+\.(input_layernorm|post_attention_layernorm|mlp|self_attn\.(to_([qkv]|out)|norm_[qk]))\."
)
_UNUSED = ("norm.", "lm_head.", "audio_")  # the text tower's end, and Nano's sound
_AGAIN = "Download it again."


def transformer_folder(source: str) -> Path:
    return sources.component(sources.locate(source, "transformer"), "transformer")


def read_json(file: Path) -> dict[str, Any]:
    with explained(InputError, f"Cannot read {file}", _AGAIN):
        return dict(json.loads(file.read_bytes()))


def holds_cosmos3(source: str) -> bool:
    file = transformer_folder(source) / "config.json"
    return file.is_file() and read_json(file).get("_class_name") == CLASS_NAME


def has_system_prompt(source: str) -> bool:
    """Whether diffusers' pipeline gives this folder's model one, unless it is told otherwise."""
    file = sources.locate(source, "transformer") / PIPELINE_FILE
    return not file.is_file() or bool(read_json(file).get(SYSTEM_PROMPT_KEY, True))


def read_config(source: str) -> dict[str, Any]:
    """As it is stored."""
    require(
        holds_cosmos3(source),
        f"{redact(source)} holds no {CLASS_NAME}. Give a diffusers folder of Cosmos 3, such as nvidia/Cosmos3-Edge.",
    )
    config = read_json(transformer_folder(source) / "config.json")
    weight_files.check_version(config.get(weight_files.EXPORT_VERSION_KEY), source)
    require(not config.get("attention_bias"), f"{redact(source)} has attention biases. Use Cosmos 3 Edge or Nano.")
    return config


def architecture(config: Mapping[str, Any]) -> dict[str, Any]:
    axes = config.get("rope_axes_dim") or (config.get("rope_scaling") or {}).get("mrope_section")
    stated = {name: config[name] for name in DEFAULTS if config.get(name) is not None}
    return DEFAULTS | stated | {"rope_axes_dim": tuple(axes or DEFAULTS["rope_axes_dim"])}


def shards(source: str) -> list[Path]:
    return weight_files.shard_files(weight_files.main_file(transformer_folder(source))[0])


def _tensors(source: str) -> dict[str, Tensor]:
    weights = {name: tensor for file in shards(source) for name, tensor in weight_files.read_weights(file)[0].items()}
    return state_dicts.unwrapped(weights, source)


def is_of_the_text_tower(name: str) -> bool:
    return _OF_THE_TEXT_TOWER.match(name) is not None


def generator_weights(source: str, with_actions: bool) -> dict[str, Tensor]:
    """With any unknown tensors, so that they are refused or find their place in a subclass."""
    others = _UNUSED if with_actions else (*_UNUSED, *OF_THE_ACTIONS)
    return {k: t for k, t in _tensors(source).items() if not (k.startswith(others) or is_of_the_text_tower(k))}


def text_tower_weights(source: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in _tensors(source).items() if is_of_the_text_tower(name)}
