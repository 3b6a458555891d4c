"""The transformer's parts. Parameter names are those of diffusers, so its weights load as they are.

Tokens are kept as (B, T, N, D): batch, frames, patches of a frame, width. What depends on the noise level is then
computed once a frame, and broadcast.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.kernels.dispatch import wide
from lightning_cosmos.kernels.head_norm import normalise_heads
from lightning_cosmos.kernels.modulation import add_and_modulate, add_gated
from lightning_cosmos.networks.lora import Projection, project_together


def rope_table(grid: tuple[int, ...], head_dim: int, scale: tuple[float, ...], device: torch.device) -> Tensor:
    """Cosines and sines, (tokens, 2, head_dim / 2). A head's channels are divided between time, height and width."""
    spatial = head_dim // 6 * 2
    angles = []
    for axis, width in enumerate((head_dim - 2 * spatial, spatial, spatial)):
        base = 10_000 * scale[axis] ** (width / (width - 2))  # NTK scaling stretches the slowest wave by `scale`
        frequencies = base ** -(torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
        positions = torch.arange(grid[axis], device=device, dtype=torch.float32)
        shape = [size if other == axis else 1 for other, size in enumerate(grid)]
        angles.append((positions[:, None] * frequencies).view(*shape, -1).expand(*grid, -1))
    joined = torch.cat(angles, dim=-1).flatten(0, 2)
    return torch.stack([joined.cos(), joined.sin()], dim=1)


class Attention(nn.Module):
    def __init__(self, heads: int, head_dim: int, context_dim: int | None = None) -> None:
        super().__init__()
        width = heads * head_dim
        self.heads = heads
        self.to_q = Projection(width, width)
        self.to_k = Projection(context_dim or width, width)
        self.to_v = Projection(context_dim or width, width)
        self.norm_q = nn.RMSNorm(head_dim)  # these two only hold weights, for `normalise_heads`
        self.norm_k = nn.RMSNorm(head_dim)
        self.to_out = nn.ModuleList([Projection(width, width)])

    def _heads(self, x_BSD: Tensor, *layers: Projection) -> Tensor:
        return project_together(x_BSD, *layers).unflatten(-1, (len(layers), self.heads, -1))

    def forward(self, x_BTND: Tensor, context: Tensor | None = None, rope: Tensor | None = None) -> Tensor:
        x = x_BTND.flatten(1, 2)
        if context is None:
            weights = torch.stack([self.norm_q.weight, self.norm_k.weight])
            q, k, v = normalise_heads(self._heads(x, self.to_q, self.to_k, self.to_v), weights, rope)
        else:
            (q,) = normalise_heads(self._heads(x, self.to_q), self.norm_q.weight[None])
            k, v = normalise_heads(self._heads(context, self.to_k, self.to_v), self.norm_k.weight[None])
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.to_out[0](attended.transpose(1, 2).reshape(x_BTND.shape))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        up = nn.ModuleDict({"proj": Projection(width, hidden)})
        self.net = nn.ModuleDict({"0": up, "2": Projection(hidden, width)})

    def forward(self, x: Tensor) -> Tensor:
        return self.net["2"](F.gelu(self.net["0"].proj(x)))  # type: ignore[operator]


class AdaLN(nn.Module):
    """AdaLN-LoRA: shift, scale and gate are a low-rank map of the time embedding, plus a part shared by all layers."""

    def __init__(self, width: int, rank: int, parts: int = 3) -> None:
        super().__init__()
        self.parts = parts
        self.linear_1 = nn.Linear(width, rank, bias=False)
        self.linear_2 = nn.Linear(rank, parts * width, bias=False)

    def forward(self, time_BTD: Tensor, shared_BTF: Tensor) -> tuple[Tensor, ...]:
        own = wide(self.linear_2(self.linear_1(time_BTD)))
        return tuple(part.contiguous() for part in (own + shared_BTF[..., : own.shape[-1]]).chunk(self.parts, dim=-1))


class Block(nn.Module):
    def __init__(self, heads: int, head_dim: int, context_dim: int, mlp_ratio: float, adaln_rank: int) -> None:
        super().__init__()
        width = heads * head_dim
        self.norm1 = AdaLN(width, adaln_rank)
        self.attn1 = Attention(heads, head_dim)
        self.norm2 = AdaLN(width, adaln_rank)
        self.attn2 = Attention(heads, head_dim, context_dim)
        self.norm3 = AdaLN(width, adaln_rank)
        self.ff = FeedForward(width, int(width * mlp_ratio))

    def forward(self, x: Tensor, context: Tensor, time: Tensor, shared: Tensor, rope: Tensor) -> Tensor:
        shift, scale, gate_1 = self.norm1(time, shared)
        x, h = add_and_modulate(x, shift, scale)
        shift, scale, gate_2 = self.norm2(time, shared)
        x, h = add_and_modulate(x, shift, scale, self.attn1(h, rope=rope), gate_1)
        shift, scale, gate_3 = self.norm3(time, shared)
        x, h = add_and_modulate(x, shift, scale, self.attn2(h, context), gate_2)
        return add_gated(x, self.ff(h), gate_3)


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = {"linear_1": nn.Linear(width, width, bias=False), "linear_2": nn.Linear(width, 3 * width, bias=False)}
        self.t_embedder = nn.ModuleDict(layers)
        self.norm = nn.RMSNorm(width, eps=1e-6)

    def forward(self, timestep_BT: Tensor) -> tuple[Tensor, Tensor]:
        """The input of every AdaLN, and the part of the modulation that they share."""
        weight = self.norm.weight
        half = len(weight) // 2
        exponents = torch.arange(half, device=weight.device, dtype=torch.float32) * (-math.log(10_000) / half)
        angles = wide(timestep_BT)[..., None] * exponents.exp()
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1).to(weight.dtype)
        shared = self.t_embedder["linear_2"](F.silu(self.t_embedder["linear_1"](waves)))
        return F.silu(self.norm(waves)).to(shared.dtype), shared
