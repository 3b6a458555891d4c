"""The transformer's parts. Parameter names are those of diffusers, so its weights load as they are.

Tokens are kept as (B, T, N, D): batch, frames, patches of a frame, width. What depends on the noise level is then
computed once a frame, and broadcast.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_cosmos.kernels.cross_attention import attend, attend_to_text
from lightning_cosmos.kernels.dispatch import wide
from lightning_cosmos.kernels.gelu import gelu
from lightning_cosmos.kernels.head_norm import normalise_heads
from lightning_cosmos.kernels.modulation import add_and_modulate, add_gated
from lightning_cosmos.networks.costs import Arithmetic, BlockCost
from lightning_cosmos.networks.fast.matrices import Matrix, StackedBlock, in_float8, matrix_of
from lightning_cosmos.networks.projection import Projection, any_wrapped, fuse_in_float8, project
from lightning_cosmos.parallel.context import UNSPLIT, Split

Text = Tensor | tuple[Tensor, ...]  # embeddings, or a block's keys and values of them


def rope_table(
    grid: tuple[int, ...], head_dim: int, scale: tuple[float, ...], device: torch.device, time_step: float = 1
) -> Tensor:
    """Cosines and sines, (tokens, 2, head_dim / 2). A head's channels are divided between time, height and width."""
    spatial = head_dim // 6 * 2
    angles = []
    for axis, width in enumerate((head_dim - 2 * spatial, spatial, spatial)):
        base = 10_000 * scale[axis] ** (width / (width - 2))  # NTK scaling stretches the slowest wave by `scale`
        frequencies = base ** -(torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
        positions = torch.arange(grid[axis], device=device, dtype=torch.float32)
        positions = positions * time_step if axis == 0 and time_step != 1 else positions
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

    def _heads(self, x_BSD: Tensor, matrix: Matrix, *layers: Projection) -> Tensor:
        return project(x_BSD, matrix, *layers).unflatten(-1, (len(layers), self.heads, -1))

    def _join(self, attended_BSHE: Tensor, matrix: Matrix, shape: torch.Size) -> Tensor:
        return project(attended_BSHE.reshape(shape), matrix, *self.to_out)


class SelfAttention(Attention):
    def forward(
        self,
        x_BTND: Tensor,
        rope: Tensor,
        norms: Tensor,
        qkv: Matrix,
        out: Matrix,
        unread: int = 0,
        split: Split = UNSPLIT,
    ) -> Tensor:
        """The result lacks the first `unread` frames."""
        packed = self._heads(x_BTND.flatten(1, 2), qkv, self.to_q, self.to_k, self.to_v)
        q, k, v = normalise_heads(packed, norms, rope)
        if unread:
            q, x_BTND = q[:, unread * x_BTND.shape[2] :], x_BTND[:, unread:]
        return self._join(split.attend(attend, q, k, v), out, x_BTND.shape)


class CrossAttention(Attention):
    def read(self, text: Tensor, norms: Tensor, kv: Matrix) -> tuple[Tensor, ...]:
        both = wide(norms[0]) * norms[1]  # with no rotation, the few keys can take both weights
        return normalise_heads(self._heads(text, kv, self.to_k, self.to_v), both[None])

    def forward(
        self, x_BTND: Tensor, text: Text, lengths: Tensor, norms: Tensor, q: Matrix, kv: Matrix, out: Matrix
    ) -> Tensor:
        queries = self._heads(x_BTND.flatten(1, 2), q, self.to_q).squeeze(2)
        k, v = self.read(text, norms, kv) if isinstance(text, Tensor) else text
        return self._join(attend_to_text(queries, k, v, lengths), out, x_BTND.shape)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        up = nn.ModuleDict({"proj": Projection(width, hidden)})
        self.net = nn.ModuleDict({"0": up, "2": Projection(hidden, width)})

    def layers(self) -> tuple[Any, Any]:
        return self.net["0"].proj, self.net["2"]

    def forward(self, x: Tensor, up: Matrix, down: Matrix) -> Tensor:
        first, second = self.layers()
        if fuse_in_float8(up, down, first, second):
            return in_float8(x, up, down)
        hidden = project(x, up, first)
        if torch.compiler.is_compiling() and down.adapters is not None and not down.weight.requires_grad:
            # The largest activation, kept for one small adapter. The GELU's backward kernel can write it again.
            # It is torch's own GELU, as torch 2.11 recomputes nothing inside an autograd.Function.
            return project(checkpoint(F.gelu, hidden, use_reentrant=False), down, second)
        return project(gelu(hidden), down, second)


class AdaLN(nn.Module):
    """AdaLN-LoRA: shift, scale and gate are a low-rank map of the time embedding, plus a part shared by all layers."""

    def __init__(self, width: int, rank: int, parts: int = 3) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(width, rank, bias=False)
        self.linear_2 = nn.Linear(rank, parts * width, bias=False)

    def forward(self, time_BTD: Tensor, shared_BTF: Tensor) -> tuple[Tensor, ...]:
        if any_wrapped(self.linear_1, self.linear_2):
            own_BTF = wide(self.linear_2(self.linear_1(time_BTD)))
            total_BTF = own_BTF + shared_BTF[..., : own_BTF.shape[-1]]
            return tuple(part.contiguous() for part in total_BTF.split(time_BTD.shape[-1], dim=-1))
        return modulations(time_BTD, shared_BTF, self.linear_1.weight, self.linear_2.weight)


def modulations(time_BTD: Tensor, shared_BTF: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    """The parts of several `AdaLN`s from their stacked weights, each (B, T, D). Their cost is in launching kernels."""
    (B, T, D), rank = time_BTD.shape, up.shape[1]
    low_NMR = F.linear(time_BTD, down).reshape(B * T, -1, rank).transpose(0, 1)
    own_NMF = wide(low_NMR @ up.unflatten(0, (low_NMR.shape[0], -1)).mT)
    total = own_NMF + shared_BTF.flatten(0, 1)[:, : own_NMF.shape[-1]]
    return total.unflatten(2, (-1, D)).transpose(1, 2).contiguous().view(-1, B, T, D).unbind()


def block_cost(D: int, text_width: int, ratio: float, S: int, L: int, arithmetic: Arithmetic = "16-bit") -> BlockCost:
    """For S tokens of width D, and L of text."""
    # Fused kernels keep fewer intermediates, and FP8 keeps the inputs of its products in one byte.
    widths = {"float32": 23 + 2 * ratio, "16-bit": 18 + 2 * ratio, "float8": 16 + 1.5 * ratio}[arithmetic]
    matrices = 2 * S * D * D * (6 + 2 * ratio) + 4 * L * text_width * D
    spared = 3 + ratio if arithmetic == "float32" else widths - (15 + ratio)  # for the gates, and the GELU's output
    return BlockCost(S * D, (widths * S + 3 * L) * D, 4 * S * D, matrices, 4 * S * (S + L) * D, spared * S * D)


class Block(StackedBlock):
    SMALL, ON_TEXT, ON_UNREAD = ("adaln_down", "adaln_up", "qk_norms"), ("text_kv",), ("qkv",)

    def __init__(self, heads: int, head_dim: int, context_dim: int, mlp_ratio: float, adaln_rank: int) -> None:
        super().__init__()
        width = heads * head_dim
        self.norm1 = AdaLN(width, adaln_rank)
        self.attn1 = SelfAttention(heads, head_dim)
        self.norm2 = AdaLN(width, adaln_rank)
        self.attn2 = CrossAttention(heads, head_dim, context_dim)
        self.norm3 = AdaLN(width, adaln_rank)
        self.ff = FeedForward(width, int(width * mlp_ratio))
        self._sizes = (width, context_dim, mlp_ratio)

    def cost(self, tokens: int, text_tokens: int, arithmetic: Arithmetic) -> BlockCost:
        return block_cost(*self._sizes, tokens, text_tokens, arithmetic)

    def stacks(self) -> dict[str, list[Any]]:
        norms, own, text, (up, down) = (self.norm1, self.norm2, self.norm3), self.attn1, self.attn2, self.ff.layers()
        return {
            "adaln_down": [norm.linear_1 for norm in norms],
            "adaln_up": [norm.linear_2 for norm in norms],
            "qk_norms": [own.norm_q, own.norm_k, text.norm_q, text.norm_k],
            "qkv": [own.to_q, own.to_k, own.to_v],
            "out": [own.to_out[0]],
            "text_q": [text.to_q],
            "text_kv": [text.to_k, text.to_v],
            "text_out": [text.to_out[0]],
            "up": [up],
            "down": [down],
        }

    def read_text(self, text: Tensor, matrices: dict[str, Matrix]) -> Text:
        return self.attn2.read(text, matrices["qk_norms"].weight.view(2, 2, -1)[1], matrices["text_kv"])

    def forward(
        self,
        x: Tensor,
        text: Text,
        lengths: Tensor,
        time: Tensor,
        shared: Tensor,
        rope: Tensor,
        matrices: dict[str, Matrix] | None = None,
        *,
        unread_frames: int = 0,
        twins: bool = False,
        split: Split = UNSPLIT,
    ) -> Tensor:
        m = matrices or {name: matrix_of(layers) for name, layers in self.stacks().items()}
        norms = (self.norm1, self.norm2, self.norm3)
        if any(any_wrapped(norm.linear_1, norm.linear_2) for norm in norms):
            parts = tuple(part for norm in norms for part in norm(time, shared))
        else:
            parts = modulations(time, shared, m["adaln_down"].weight, m["adaln_up"].weight)
        own_norms, text_norms = m["qk_norms"].weight.view(2, 2, -1).unbind()
        x, h = add_and_modulate(x, *parts[:2])
        h, options = (
            h[: len(h) // 2] if twins else h,
            (unread_frames, split) if unread_frames or split.ranks > 1 else (),
        )
        from_self = self.attn1(h, rope, own_norms, m["qkv"], m["out"], *options)
        if twins:
            from_self = from_self.repeat(2, 1, 1, 1)
        if unread_frames:
            x, parts = x[:, unread_frames:], tuple(part[:, unread_frames:] for part in parts)
        gate_1, shift_2, scale_2, gate_2, shift_3, scale_3, gate_3 = parts[2:]
        x, h = add_and_modulate(x, shift_2, scale_2, from_self, gate_1)
        from_text = self.attn2(h, text, lengths, text_norms, m["text_q"], m["text_kv"], m["text_out"])
        x, h = add_and_modulate(x, shift_3, scale_3, from_text, gate_2)
        x = add_gated(x, self.ff(h, m["up"], m["down"]), gate_3)
        return F.pad(x, (0, 0, 0, 0, unread_frames, 0)) if unread_frames else x


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = {"linear_1": nn.Linear(width, width, bias=False), "linear_2": nn.Linear(width, 3 * width, bias=False)}
        self.t_embedder = nn.ModuleDict(layers)
        self.norm = nn.RMSNorm(width, eps=1e-6)

    def forward(self, timestep_BT: Tensor, *added: Tensor) -> tuple[Tensor, Tensor]:
        """The input of every AdaLN, and the part of the modulation that they share. `added` has a term for each."""
        weight = self.norm.weight
        half = len(weight) // 2
        exponents = torch.arange(half, device=weight.device, dtype=torch.float32) * (-math.log(10_000) / half)
        angles = wide(timestep_BT)[..., None] * exponents.exp()
        waves = torch.cat([angles.cos(), angles.sin()], dim=-1).to(weight.dtype)
        shared = self.t_embedder["linear_2"](F.silu(self.t_embedder["linear_1"](waves)))
        if added:
            waves, shared = waves + added[0], shared + added[1]
        return F.silu(self.norm(waves)).to(shared.dtype), shared
