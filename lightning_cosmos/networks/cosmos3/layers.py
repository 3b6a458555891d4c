"""The generator's parts. Parameter names are those of diffusers, so its weights load as they are.

Tokens are (B, 1, S, D): the patches of all frames and then any actions, as one frame, since no layer tells them apart.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.kernels.dispatch import wide
from lightning_cosmos.kernels.head_norm import normalise_heads
from lightning_cosmos.kernels.joint_attention import attend_jointly
from lightning_cosmos.networks.costs import Arithmetic, BlockCost
from lightning_cosmos.networks.fast.matrices import Matrix, StackedBlock, in_float8, matrix_of
from lightning_cosmos.networks.projection import Projection, any_wrapped, fuse_in_float8, project
from lightning_cosmos.parallel.context import UNSPLIT, Split

_TIME_WAVES = 128


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    widened = wide(x)
    return (widened * (widened.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def activate(up: Tensor, gate: Tensor | None) -> Tensor:
    """Nano's gated SiLU, or Edge's squared ReLU. That is a product, as autocast would widen a power."""
    if gate is not None:
        return F.silu(gate) * up
    positive = F.relu(up)
    return positive * positive


def normalises_text_keys(config: Mapping[str, Any]) -> bool:
    """Then the norm trains with the generator, and the text comes before it and before the rotation."""
    return config["use_und_k_norm_for_gen"] and not config["qk_norm_for_text"]


class FeedForward(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.gate_proj = Projection(width, hidden) if config["hidden_act"] == "silu" else None
        self.up_proj = Projection(width, hidden)
        self.down_proj = Projection(hidden, width)

    def stacks(self) -> dict[str, list[Any]]:
        """The gate has its own: stacked, frozen weights would need a second copy, which is 7 GB of Nano."""
        gate = {} if self.gate_proj is None else {"gate": [self.gate_proj]}
        return gate | {"up": [self.up_proj], "down": [self.down_proj]}

    def forward(self, x: Tensor, matrices: Mapping[str, Matrix]) -> Tensor:
        up, down = matrices["up"], matrices["down"]
        if self.gate_proj is None and fuse_in_float8(up, down, self.up_proj, self.down_proj):
            return in_float8(x, up, down, activation="relu2")
        gate = None if self.gate_proj is None else project(x, matrices["gate"], self.gate_proj)
        return project(activate(project(x, up, self.up_proj), gate), down, self.down_proj)


class JointAttention(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        width, self.head_dim, self.eps = config["hidden_size"], config["head_dim"], config["rms_norm_eps"]
        queries, keys = (config[name] * self.head_dim for name in ("num_attention_heads", "num_key_value_heads"))
        self.add_q_proj = Projection(width, queries)
        self.add_k_proj = Projection(width, keys)
        self.add_v_proj = Projection(width, keys)
        self.to_add_out = Projection(queries, width)
        self.norm_added_q = nn.RMSNorm(self.head_dim)  # the norms only hold weights
        self.norm_added_k = nn.RMSNorm(self.head_dim)
        self.k_norm_und_for_gen = nn.RMSNorm(self.head_dim) if normalises_text_keys(config) else None

    def stacks(self) -> dict[str, list[Any]]:
        norms = [self.norm_added_q, self.norm_added_k, self.k_norm_und_for_gen]
        return {
            "qk_norms": [norm for norm in norms if norm is not None],
            "q": [self.add_q_proj],
            "kv": [self.add_k_proj, self.add_v_proj],
            "out": [self.to_add_out],
        }

    def _heads(self, x: Tensor, matrix: Matrix, norm: Tensor, rope: Tensor, *layers: Projection) -> list[Tensor]:
        """The batch goes through the kernel as one sequence, because each sample has positions of its own."""
        packed = project(x, matrix, *layers).reshape(1, rope.shape[:2].numel(), len(layers), -1, self.head_dim)
        parts = normalise_heads(packed, norm, rope.flatten(0, 1), self.eps)
        return [part[0].unflatten(0, rope.shape[:2]) for part in parts]

    def forward(
        self,
        x: Tensor,
        text_BL2GE: Tensor,
        lengths: Tensor,
        rope: Tensor,
        text_rope: Tensor,
        m: Mapping[str, Matrix],
        split: Split,
    ) -> Tensor:
        norms = m["qk_norms"].weight.view(-1, 1, self.head_dim)
        (q,) = self._heads(x, m["q"], norms[0], rope, self.add_q_proj)
        k, v = self._heads(x, m["kv"], norms[1], rope, self.add_k_proj, self.add_v_proj)
        text_k, text_v = map(split.own_heads, text_BL2GE.unbind(2))
        if self.k_norm_und_for_gen is not None:
            (text_k,) = normalise_heads(text_k.unsqueeze(2), norms[2], text_rope, self.eps)
        attended = split.attend(
            functools.partial(attend_jointly, text_k=text_k, text_v=text_v, lengths=lengths), q, k, v
        )
        return project(attended.reshape(*x.shape[:3], -1), m["out"], self.to_add_out)


def block_cost(config: Mapping[str, Any], S: int, L: int) -> BlockCost:
    """For S tokens, and L of text. FP8 is taken to keep as much as 16 bits do."""
    D, hidden, ups = config["hidden_size"], config["intermediate_size"], 1 + (config["hidden_act"] == "silu")
    Q, K = (config[name] * config["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    kept = S * (4 * D + 3 * Q + 3 * K + (1 + ups) * hidden) + 5 * L * K  # with the text before and after dropout
    matrices = 2 * S * D * (2 * Q + 2 * K + (1 + ups) * hidden)
    return BlockCost(S * D, kept, 2 * S * (Q + K), matrices, 4 * S * (S + L) * Q)


class Block(StackedBlock):
    SMALL, JOINS_TEXT = ("norms", "qk_norms"), True

    def __init__(self, config: Mapping[str, Any], index: int) -> None:
        super().__init__()
        self.index, self.eps, self._config = index, config["rms_norm_eps"], config
        self.input_layernorm_moe_gen = nn.RMSNorm(config["hidden_size"])
        self.self_attn = JointAttention(config)
        self.post_attention_layernorm_moe_gen = nn.RMSNorm(config["hidden_size"])
        self.mlp_moe_gen = FeedForward(config)

    def stacks(self) -> dict[str, list[Any]]:
        norms = [self.input_layernorm_moe_gen, self.post_attention_layernorm_moe_gen]
        return {"norms": norms, **self.self_attn.stacks(), **self.mlp_moe_gen.stacks()}

    def cost(self, tokens: int, text_tokens: int, arithmetic: Arithmetic) -> BlockCost:
        return block_cost(self._config, tokens, text_tokens)

    def own_text(self, text: Tensor) -> Tensor:
        return text[:, :, self.index]

    def read_text(self, text: Tensor, matrices: dict[str, Matrix]) -> Tensor:
        return self.own_text(text).contiguous()

    def __call__(self, x: Tensor, text: Tensor, *rest: Any, **options: Any) -> Tensor:
        """`forward` must not see the index, or each block would be compiled on its own."""
        return super().__call__(x, self.own_text(text), *rest, **options)

    def forward(
        self,
        x: Tensor,
        text: Tensor,
        lengths: Tensor,
        rope: Tensor,
        text_rope: Tensor,
        matrices: dict[str, Matrix] | None = None,
        *,
        split: Split = UNSPLIT,
    ) -> Tensor:
        m = matrices or {name: matrix_of(layers) for name, layers in self.stacks().items()}
        first, second = m["norms"].weight.view(2, -1).unbind()
        x = x + self.self_attn(rms_norm(x, first, self.eps), text, lengths, rope, text_rope, m, split)
        return x + self.mlp_moe_gen(rms_norm(x, second, self.eps), m)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(2 * _TIME_WAVES, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, timestep: Tensor) -> Tensor:
        """In float32: timesteps are at most 1, so all waves are slow, and bfloat16 would blur the levels."""
        exponents = torch.arange(_TIME_WAVES, device=timestep.device, dtype=torch.float32) * -math.log(10_000)
        angles = wide(timestep)[..., None] * (exponents / _TIME_WAVES).exp()
        with torch.autocast(timestep.device.type, enabled=False):
            hidden = _in_full(self.linear_1, torch.cat([angles.cos(), angles.sin()], dim=-1))
            return _in_full(self.linear_2, F.silu(hidden))


def _in_full(layer: nn.Linear, x: Tensor) -> Tensor:
    if any_wrapped(layer):
        return layer(x.to(layer.weight.dtype))
    weight = wide(layer.weight)
    return F.linear(x.to(weight.dtype), weight, wide(layer.bias))


class DomainLinear(nn.Module):
    """A linear layer for each kind of robot."""

    def __init__(self, inputs: int, outputs: int, domains: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.fc = nn.Embedding(domains, inputs * outputs)
        self.bias = nn.Embedding(domains, outputs)

    def forward(self, x_BKC: Tensor, domain_B: Tensor) -> Tensor:
        weight = self.fc(domain_B).unflatten(1, (self.inputs, -1))
        return torch.baddbmm(self.bias(domain_B)[:, None], x_BKC.to(weight.dtype), weight)
