"""The transformer's parts. Parameter names are those of diffusers, so its weights load as they are.

Tokens are kept as (B, T, N, D): batch, frames, patches of a frame, width. What depends on the noise level is then
computed once a frame, and broadcast.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.networks.lora import Projection, project_together

Rope = tuple[Tensor, Tensor]  # cos and sin, (tokens, 1, head width / 2)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rope_angles(grid: tuple[int, ...], head_dim: int, scale: tuple[float, ...], device: torch.device) -> Tensor:
    """3D rotary angles: a head's channels are divided between time, height and width."""
    spatial = head_dim // 6 * 2
    angles = []
    for axis, width in enumerate((head_dim - 2 * spatial, spatial, spatial)):
        base = 10_000 * scale[axis] ** (width / (width - 2))  # NTK scaling stretches the slowest wave by `scale`
        frequencies = base ** -(torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
        positions = torch.arange(grid[axis], device=device, dtype=torch.float32)
        shape = [size if other == axis else 1 for other, size in enumerate(grid)]
        angles.append((positions[:, None] * frequencies).view(*shape, -1).expand(*grid, -1))
    return torch.cat(angles, dim=-1).flatten(0, 2)[:, None]


class HeadNorm(nn.RMSNorm):
    """RMS normalisation of each head, then the rotary embedding."""

    def __init__(self, head_dim: int) -> None:
        super().__init__(head_dim, eps=1e-5)

    def forward(self, x_BSHE: Tensor, rope: Rope | None = None) -> Tensor:
        x = _wide(x_BSHE)
        x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight
        if rope is not None:
            (cos, sin), (first, second) = rope, x.chunk(2, dim=-1)
            x = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return x.to(x_BSHE.dtype)


class Attention(nn.Module):
    def __init__(self, heads: int, head_dim: int, context_dim: int | None = None) -> None:
        super().__init__()
        width = heads * head_dim
        self.heads = heads
        self.to_q = Projection(width, width)
        self.to_k = Projection(context_dim or width, width)
        self.to_v = Projection(context_dim or width, width)
        self.norm_q = HeadNorm(head_dim)
        self.norm_k = HeadNorm(head_dim)
        self.to_out = nn.ModuleList([Projection(width, width)])

    def forward(self, x_BTND: Tensor, context: Tensor | None = None, rope: Rope | None = None) -> Tensor:
        x = x_BTND.flatten(1, 2)
        if context is None:
            parts = project_together(x, self.to_q, self.to_k, self.to_v)
        else:
            parts = [self.to_q(x), *project_together(context, self.to_k, self.to_v)]
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        q, k, v = (part.transpose(1, 2) for part in (self.norm_q(q, rope), self.norm_k(k, rope), v))
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return self.to_out[0](attended.reshape(x_BTND.shape))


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

    def forward(self, x_BTND: Tensor, time_BTD: Tensor, shared_BTF: Tensor) -> tuple[Tensor, ...]:
        """The normalised and modulated tokens, and the gate if there is one."""
        own = _wide(self.linear_2(self.linear_1(time_BTD)))
        shift, scale, *gate = (own + shared_BTF[..., : own.shape[-1]]).unsqueeze(2).chunk(self.parts, dim=-1)
        normalised = F.layer_norm(_wide(x_BTND), x_BTND.shape[-1:], eps=1e-6)
        return torch.addcmul(shift, normalised, 1 + scale).to(x_BTND.dtype), *gate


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

    def forward(self, x: Tensor, context: Tensor, time: Tensor, shared: Tensor, rope: Rope) -> Tensor:
        h, gate = self.norm1(x, time, shared)
        x = torch.addcmul(x, gate, self.attn1(h, rope=rope)).to(h.dtype)
        h, gate = self.norm2(x, time, shared)
        x = torch.addcmul(x, gate, self.attn2(h, context)).to(h.dtype)
        h, gate = self.norm3(x, time, shared)
        return torch.addcmul(x, gate, self.ff(h)).to(h.dtype)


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
        angles = _wide(timestep_BT)[..., None] * exponents.exp()
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1).to(weight.dtype)
        shared = self.t_embedder["linear_2"](F.silu(self.t_embedder["linear_1"](waves)))
        return F.silu(self.norm(waves)).to(shared.dtype), shared
