"""The half of Cosmos 3 that reads the caption. It never sees the video, so it runs once, and without gradients."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.networks.cosmos3.layers import activate, normalises_text_keys
from lightning_cosmos.networks.cosmos3.positions import text_rope

EMBEDDING = "embed_tokens.weight"


def weight_names(config: Mapping[str, Any]) -> list[str]:
    layers = ["input_layernorm", "post_attention_layernorm", "mlp.up_proj", "mlp.down_proj"]
    layers += [f"self_attn.to_{part}" for part in ("q", "k", "v", "out")]
    layers += ["mlp.gate_proj"] * (config["hidden_act"] == "silu")
    layers += ["self_attn.norm_q", "self_attn.norm_k"] * config["qk_norm_for_text"]
    return [EMBEDDING, *(f"layers.{i}.{name}.weight" for i in range(config["num_hidden_layers"]) for name in layers)]


class TextTower(torch.nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config = config
        for name, weight in weights.items():
            self.register_buffer(name.removesuffix(".weight").replace(".", "/"), weight)

    @property
    def embedding(self) -> Tensor:
        return self.get_buffer("embed_tokens")

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def forward(self, ids_BL: Tensor) -> Tensor:
        """Each layer's keys and values, side by side: (B, L, layers × 2 × KV heads × head_dim).

        A token sees only those before it, so any padding at the end changes nothing.
        """
        config, x = self.config, F.embedding(ids_BL, self.embedding)
        rope, count = text_rope(ids_BL.shape[1], config, x.device).to(x.dtype), config["num_hidden_layers"]
        read = x.new_empty(*ids_BL.shape, count, 2, config["num_key_value_heads"], config["head_dim"])
        for index in range(count):
            h = self._norm(x, index, "input_layernorm")
            q, k, v = (self._heads(h, index, part) for part in "qkv")
            q, rotated = _rotated(q, rope), _rotated(k, rope)
            read[:, :, index, 0], read[:, :, index, 1] = k if normalises_text_keys(config) else rotated, v
            if index < count - 1:  # the rest of the last layer only serves to write text
                x = self._rest_of_layer(x, index, q, rotated, v)
        return read.flatten(2)

    def _rest_of_layer(self, x: Tensor, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self._linear(attended.transpose(1, 2).flatten(2), index, "self_attn/to_out")
        h = self._norm(x, index, "post_attention_layernorm")
        gate = self._linear(h, index, "mlp/gate_proj") if self.config["hidden_act"] == "silu" else None
        return x + self._linear(activate(self._linear(h, index, "mlp/up_proj"), gate), index, "mlp/down_proj")

    def _heads(self, x: Tensor, index: int, part: str) -> Tensor:
        heads = self._linear(x, index, f"self_attn/to_{part}").unflatten(-1, (-1, self.config["head_dim"]))
        has_norm = part != "v" and self.config["qk_norm_for_text"]
        return self._norm(heads, index, f"self_attn/norm_{part}") if has_norm else heads

    def _linear(self, x: Tensor, index: int, name: str) -> Tensor:
        return F.linear(x, self.get_buffer(f"layers/{index}/{name}"))

    def _norm(self, x: Tensor, index: int, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.get_buffer(f"layers/{index}/{name}"), self.config["rms_norm_eps"])


def _rotated(x_BLHE: Tensor, rope: Tensor) -> Tensor:
    """In the tower's precision, as in diffusers, and in few passes over memory: the tower is not compiled."""
    (cos, sin), halves = rope.chunk(2, dim=1), x_BLHE.unflatten(-1, (2, -1))
    rotated = halves * cos[:, None]
    rotated[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
    rotated[..., 1, :].addcmul_(halves[..., 0, :], sin)
    return rotated.flatten(-2)
