"""The text of Anima."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_cosmos.contracts import pad_text
from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.networks import sources, weight_files
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.encoders.text import TextEncoder, load_tokenizer, require_kind
from lightning_cosmos.networks.predict.files import read_text_adapter
from lightning_cosmos.networks.predict.releases import ANIMA

_QWEN3_THETA = 1e6  # of its rotary embedding, which a single file does not record


class _TextPath(nn.Module):
    def __init__(self, language_model: Any, adapter: Any) -> None:
        super().__init__()
        self.language_model, self.adapter = language_model, adapter

    @property
    def device(self) -> torch.device:
        return self.adapter.device

    def forward(self, ids: Tensor, t5_ids: Tensor) -> Tensor:
        if ids.numel():
            states = self.language_model(ids, use_cache=False).last_hidden_state
        else:  # attention to a row of zeros adds nothing
            states = self.adapter.embed.weight.new_zeros(1, 1, self.adapter.config.source_dim)
        return self.adapter(states, t5_ids)[0, : t5_ids.shape[1]]


@dataclass(kw_only=True)
class AnimaTextEncoder(PretrainedEncoder, TextEncoder):
    """The text encoder of Anima: Qwen3-0.6B, and the frozen adapter that turns its states into one row a T5 token.

    Args:
        source: A diffusers pipeline, or Qwen3 as a folder or a single file. By default the module's `pretrained`.
        dtype: The precision that it runs in.
        max_length: Tokens kept, and padded to.
        adapter: A pipeline, or a single file of the network, which holds the adapter as `llm_adapter`. By default the
            module's `pretrained` if it has one, else `source`.
        vocabularies: A pipeline with `tokenizer` and `t5_tokenizer`. By default `source` if it is one, else Anima's on
            Hugging Face.
    """

    adapter: str | None = None
    vocabularies: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._empty: Tensor | None = None

    def portable(self) -> Self:
        other = super().portable()
        other.adapter, other.vocabularies = sources.portable(self.adapter), sources.portable(self.vocabularies)
        return other

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        root = sources.locate(source, "text_encoder", "tokenizer", "t5_tokenizer")
        language_model, report = self._load_qwen3(root, source)
        adapter, missing = self._load_adapter(self.adapter or source)
        holder = self.vocabularies or (source if (root / "t5_tokenizer").is_dir() else ANIMA.pipeline)
        folder = sources.locate(holder, "tokenizer", "t5_tokenizer")
        self._tokenizers = [load_tokenizer(folder / name, holder) for name in ("tokenizer", "t5_tokenizer")]
        return _TextPath(language_model, adapter), {"missing_keys": [*report["missing_keys"], *missing]}

    def _load_qwen3(self, root: Path, source: str) -> tuple[Any, dict[str, Any]]:
        transformers, dtype = optional_import("transformers"), getattr(torch, self.dtype)
        state = weight_files.read_weights(root)[0] if root.is_file() else {}
        weights = {name.removeprefix("model."): value for name, value in state.items() if name != "lm_head.weight"}
        if "layers.0.self_attn.q_norm.weight" in weights:
            options = {"config": transformers.Qwen3Config(**_qwen3_sizes(weights)), "output_loading_info": True}
            return transformers.Qwen3Model.from_pretrained(None, state_dict=weights, dtype=dtype, **options)
        folder, config = self._config(root, "text_encoder")
        require_kind(config, "AnimaTextEncoder", source)
        return transformers.Qwen3Model.from_pretrained(folder, dtype=dtype, **self._loading_options(folder))

    def _load_adapter(self, source: str) -> tuple[Any, list[str]]:
        """With the names that its files lack."""
        kind, dtype = optional_import("diffusers").AnimaTextConditioner, getattr(torch, self.dtype)
        root = sources.locate(source, "text_conditioner")
        if (folder := root / "text_conditioner").is_dir():
            adapter, report = kind.from_pretrained(folder, torch_dtype=dtype, **self._loading_options(folder))
            return adapter, report["missing_keys"]
        weights = read_text_adapter(root, source) if root.is_file() else {}
        remedy = "Give Anima's pipeline, or a single file of its network, in --model.text_encoder.adapter."
        require(weights, f"{source} holds no text adapter. {remedy}")
        adapter = kind(**_adapter_sizes(weights))
        adapter.load_state_dict({name: value for name, value in weights.items() if not name.endswith("inv_freq")})
        for parameter in adapter.parameters():  # the rotary frequencies stay in float32
            parameter.data = parameter.data.to(dtype)
        return adapter, []

    @torch.no_grad()
    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        model = self.model(device)
        options = {"truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        ids = [tokenizer([caption], **options).input_ids.to(device) for tokenizer in self._tokenizers]
        with torch.autocast(device.type, enabled=False):
            return model(*ids)

    def no_text(self, text_BLE: Tensor) -> Tensor:
        """The empty caption, which is what Anima's guidance steers away from."""
        if self._empty is None:
            was_loaded = self._model is not None
            with torch.inference_mode(False):
                self._empty = self.encode_one("", text_BLE.device).clone()
            if not was_loaded:  # a run from a cache has no other use for it
                self.unload()
        return pad_text(self._empty.to(text_BLE.device), text_BLE.shape[1])


def _count(weights: Mapping[str, Tensor], part: str) -> int:
    return 1 + max(int(match[1]) for name in weights if (match := re.match(rf"{part}\.(\d+)\.", name)))


def _qwen3_sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    rows = {name: len(weights[f"layers.0.self_attn.{name}.weight"]) for name in ("q_norm", "q_proj", "k_proj")}
    vocabulary, width = weights["embed_tokens.weight"].shape
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(weights["layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": _count(weights, "layers"),
        "head_dim": rows["q_norm"],
        "num_attention_heads": rows["q_proj"] // rows["q_norm"],
        "num_key_value_heads": rows["k_proj"] // rows["q_norm"],
        "rope_parameters": {"rope_type": "default", "rope_theta": _QWEN3_THETA},
    }


def _adapter_sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    vocabulary, target = weights["embed.weight"].shape
    width, source = weights["blocks.0.cross_attn.k_proj.weight"].shape
    return {
        "source_dim": source,
        "target_dim": target,
        "model_dim": width,
        "num_layers": _count(weights, "blocks"),
        "num_attention_heads": width // len(weights["blocks.0.cross_attn.q_norm.weight"]),
        "mlp_ratio": len(weights["blocks.0.mlp.0.weight"]) / width,
        "target_vocab_size": vocabulary,
    }
