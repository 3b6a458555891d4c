"""How diffusers and NVIDIA describe the network, and the way to and from ours. Our tensor names are diffusers'."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cosmos.errors import require
from lightning_cosmos.networks.predict import actions

_SHARED_SETTINGS = ["in_channels", "out_channels", "num_attention_heads", "attention_head_dim", "num_layers"]
_SHARED_SETTINGS += ["mlp_ratio", "text_embed_dim", "adaln_lora_dim", "max_size", "patch_size", "rope_scale"]
_SHARED_SETTINGS += ["concat_padding_mask"]
_ACTIONS_KEY = "_cosmos_actions"  # in an export's config.json; diffusers has no such settings

_ATTENTION = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out.0": "output_proj"}
_ATTENTION |= {"norm_q": "q_norm", "norm_k": "k_norm"}
_TO_NATIVE = {
    "patch_embed.proj": "x_embedder.proj.1",
    "time_embed.t_embedder.linear_1": "t_embedder.1.linear_1",
    "time_embed.t_embedder.linear_2": "t_embedder.1.linear_2",
    "time_embed.norm": "t_embedding_norm",
    "norm_out.linear_1": "final_layer.adaln_modulation.1",
    "norm_out.linear_2": "final_layer.adaln_modulation.2",
    "proj_out": "final_layer.linear",
    "ff.net.0.proj": "mlp.layer1",
    "ff.net.2": "mlp.layer2",
    **{f"attn1.{ours}": f"self_attn.{theirs}" for ours, theirs in _ATTENTION.items()},
    **{f"attn2.{ours}": f"cross_attn.{theirs}" for ours, theirs in _ATTENTION.items()},
    **{
        f"norm{number}.linear_{layer}": f"adaln_modulation_{part}.{layer}"
        for number, part in enumerate(("self_attn", "cross_attn", "mlp"), 1)
        for layer in (1, 2)
    },
}
_FROM_NATIVE = {theirs: ours for ours, theirs in _TO_NATIVE.items()}
LANDMARKS = (
    "x_embedder.proj.1.weight",
    "final_layer.linear.weight",
    "patch_embed.proj.weight",
    "time_embed.norm.weight",
)
TEXT_ADAPTER = "llm_adapter."  # Anima's, which its single files keep inside the network
_OTHER_MODELS = {"blocks.block0.": "Cosmos 1", "control_blocks.": "Cosmos Transfer"}
_NATIVE_BOOKKEEPING = re.compile(r"^accum_|^pos_embedder\.|_extra_state$")


def _rename(name: str, blocks: tuple[str, str], layers: Mapping[str, str]) -> str:
    match = re.fullmatch(rf"(?:{blocks[0]}\.(\d+)\.)?(.+?)\.((?:lora_[AB]\.)?\w+)", name)
    if match is None:
        return name
    block, layer, tensor = match.groups()
    return f"{'' if block is None else f'{blocks[1]}.{block}.'}{layers.get(layer, layer)}.{tensor}"


def native_name(name: str) -> str:
    return _rename(name, ("transformer_blocks", "blocks"), _TO_NATIVE)


def from_native(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {
        _rename(name.replace("_checkpoint_wrapped_module.", ""), ("blocks", "transformer_blocks"), _FROM_NATIVE): value
        for name, value in weights.items()
        if not _NATIVE_BOOKKEEPING.search(name)
    }


def refuse_other_models(state: Mapping[str, Any], source: str) -> None:
    for part, model in _OTHER_MODELS.items():
        found = any(f".{part}" in f".{name}" for name in state)
        require(not found, f"{source} holds {model}, by its `{part}` weights. Use a Predict2 or Predict2.5 model.")


def native_rope_buffers(architecture: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """NVIDIA's files hold these beside the weights, and diffusers knows a Predict2 file by them."""
    spatial = architecture["attention_head_dim"] // 6 * 2
    widths = {"spatial": spatial, "temporal": architecture["attention_head_dim"] - 2 * spatial}
    longest = max(n // p for n, p in zip(architecture["max_size"], architecture["patch_size"], strict=True))
    ranges = {f"pos_embedder.dim_{axis}_range": torch.arange(0, n, 2).float() / n for axis, n in widths.items()}
    return {"pos_embedder.seq": torch.arange(longest).float(), **ranges}


def same_setting(first: Any, second: Any) -> bool:
    """Lists equal tuples, and 0.8333 stands for 20/24."""
    if not isinstance(first, list | tuple) or not isinstance(second, list | tuple):
        return first == second
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=True)
    )


def to_diffusers_config(architecture: Mapping[str, Any]) -> dict[str, Any]:
    projected = architecture["crossattn_proj_in_channels"]
    return {
        "_class_name": "CosmosTransformer3DModel",
        **{name: architecture[name] for name in _SHARED_SETTINGS},
        "extra_pos_embed_type": None,
        "use_crossattn_projection": bool(projected),
        "crossattn_proj_in_channels": projected or architecture["text_embed_dim"],
        "encoder_hidden_states_channels": architecture["text_embed_dim"],
    } | ({_ACTIONS_KEY: own} if (own := {k: v for k, v in architecture.items() if k in actions.SETTINGS}) else {})


def from_diffusers_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    kind = config.get("_class_name", "CosmosTransformer3DModel")
    require(kind == "CosmosTransformer3DModel", f"{source} holds a {kind}. Give a Cosmos transformer or its pipeline.")
    require(
        not config.get("extra_pos_embed_type") and not config.get("img_context_dim_in"),
        f"{source} has learned positions or image context (Cosmos 1 or Transfer). Use a Predict2 or Predict2.5 model.",
    )
    architecture = {k: tuple(v) if isinstance(v, list) else v for k, v in config.items() if k in _SHARED_SETTINGS}
    if config.get("use_crossattn_projection"):
        architecture["crossattn_proj_in_channels"] = config["crossattn_proj_in_channels"]
    return architecture | {k: v for k, v in config.get(_ACTIONS_KEY, {}).items() if k in actions.SETTINGS}


def architecture_from_shapes(weights: Mapping[str, Any], patch_area: int) -> dict[str, Any]:
    """All that the tensors reveal. They do not reveal `patch_size` and `rope_scale`. KeyError names a bad one."""

    def shape(layer: str) -> tuple[int, ...]:
        name = f"{layer}.weight"
        if getattr(weights.get(name), "ndim", None) != (1 if layer.endswith("norm_q") else 2):
            raise KeyError(name)
        return tuple(weights[name].shape)

    block = "transformer_blocks.0"
    (width, inputs), head_dim = shape("patch_embed.proj"), shape(f"{block}.attn1.norm_q")[0]
    blocks = [int(match[1]) for name in weights if (match := re.match(r"transformer_blocks\.(\d+)\.", name))]
    return {
        "in_channels": inputs // patch_area - 1,
        "out_channels": shape("proj_out")[0] // patch_area,
        "num_attention_heads": width // head_dim,
        "attention_head_dim": head_dim,
        "num_layers": max(blocks) + 1,
        "mlp_ratio": shape(f"{block}.ff.net.0.proj")[0] / width,
        "text_embed_dim": shape(f"{block}.attn2.to_k")[1],
        "adaln_lora_dim": shape(f"{block}.norm1.linear_1")[0],
        "crossattn_proj_in_channels": shape("crossattn_proj.0")[1] if "crossattn_proj.0.weight" in weights else None,
        **actions.settings_from_shapes(weights, "crossattn_proj.0.weight" in weights),
    }
