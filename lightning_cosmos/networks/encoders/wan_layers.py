"""The Wan VAEs' layers, on diffusers' weights, for any run of a clip's frames. Activations are (B, T, H, W, C).

Its convolutions are causal: each sees the two frames before, which are zeros at a clip's start. A clip may therefore be
cut in time anywhere between latent frames, if each convolution is handed the last frames that it saw.
"""

import itertools
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.channel_norm import Sum, add_and_activate
from lightning_cosmos.kernels.dispatch import wide

History = dict[str, Tensor]  # a convolution's name, and the last frames of its input

_ALIGNMENT = 8  # of channels, for tensor cores
_MIDDLE = ("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1")
_BLOCK = re.compile(r"((?:down|up)_blocks\..+)\.(?:conv1|to_qkv|resample\.1)\.weight")
# After doubling by repetition, three taps fall on two source pixels: these, for an even and for an odd output.
_DOUBLED_TAPS = [[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]


class Coder:
    """The encoder or the decoder, with its weights laid out for `Pass`."""

    def __init__(self, weights: Mapping[str, Tensor], decodes: bool, has_bypasses: bool = False) -> None:
        self.decodes = decodes
        blocks = [match[1] for name in weights if (match := _BLOCK.fullmatch(name))]
        self.blocks = [*_MIDDLE, *blocks] if decodes else [*blocks, *_MIDDLE]
        # Wan2.2 adds each stage's input to its output, resampled without weights. The decoder's last stage has none.
        stages = {stage: list(members) for stage, members in itertools.groupby(blocks, lambda name: name.split(".")[1])}
        bypassed = list(stages.values())[: -1 if decodes else None] if has_bypasses else []
        self.bypass_starts, self.bypass_ends = ({stage[end] for stage in bypassed} for end in (0, -1))
        self.dtype = weights["conv_in.weight"].dtype
        self.gains = {n.removesuffix(".gamma"): wide(w).flatten() * len(w) ** 0.5 for n, w in _ending(weights, "gamma")}
        self.biases = {name.removesuffix(".bias"): wide(bias) for name, bias in _ending(weights, "bias")}
        kernels = {name.removesuffix(".weight"): kernel for name, kernel in _ending(weights, "weight")}
        self.kernels = {name: self._laid_out(name, kernel) for name, kernel in kernels.items()}
        # At a clip's start the other taps meet only zeros.
        self.last_taps = {name: _channels_last(kernel[:, :, -1:]) for name, kernel in self.kernels.items()}
        for name in kernels:
            if name.endswith(".conv_shortcut"):
                second = name.replace("conv_shortcut", "conv2")
                self.biases[second] = self.biases[second] + self.biases[name]

    def _laid_out(self, name: str, kernel: Tensor) -> Tensor:
        if name.endswith("resample.1") and self.decodes:  # four outputs for each source pixel, at 4/9 of the work
            taps = torch.tensor(_DOUBLED_TAPS, device=kernel.device).to(wide(kernel))
            kernel = torch.einsum("ayh,bxw,oihw->aboiyx", taps, taps, wide(kernel)).flatten(0, 2).to(self.dtype)
        elif name.endswith("resample.1"):  # it pads only below and on the right, which would need a copy of the input
            kernel = F.pad(kernel, (1, 0, 1, 0))
        kernel = kernel if kernel.ndim == 5 else kernel.unsqueeze(2)
        inputs = -kernel.shape[1] % _ALIGNMENT if name == "conv_in" else 0
        outputs = -kernel.shape[0] % _ALIGNMENT if name == "conv_out" else 0
        return _channels_last(F.pad(kernel, (0,) * 7 + (inputs, 0, outputs)))


class Pass:
    """A run of frames through a `Coder`. A clip's first frame has a pass of its own, with no `before`."""

    def __init__(self, coder: Coder, before: History | None, continues: bool) -> None:
        self.coder, self.before = coder, before
        self.after: History | None = {} if continues else None

    def __call__(self, x: Tensor) -> Tensor:
        coder = self.coder
        x = F.pad(x.to(coder.dtype), (0, -x.shape[-1] % _ALIGNMENT)).contiguous()
        value = self._causal("conv_in", Sum(x))
        for name in coder.blocks:
            if name in coder.bypass_starts:
                value = Sum(_summed(value))  # a residual block only reads an input that has nothing left to add
                stage_input = value.x
            if f"{name}.conv1" in coder.kernels:
                # In two steps, so that the block's input is freed before its second convolution.
                value, skipped = self._residual_start(name, value)
                value = self._causal(f"{name}.conv2", value, f"{name}.norm2")._replace(residual=skipped)
                del skipped
            elif f"{name}.to_qkv" in coder.kernels:
                value = self._attention(name, value)
            else:
                value = self._upsample(name, value) if coder.decodes else self._downsample(name, value)
            if name in coder.bypass_ends:
                value = value if value.residual is None else Sum(_summed(value))
                value = value._replace(residual=self._bypass(name, stage_input, value.x.shape))
                del stage_input
        bias = coder.biases["conv_out"]
        return self._causal("conv_out", value, "norm_out").x[..., : len(bias)] + bias

    def _causal(self, name: str, value: Sum, norm: str = "", keep_sum: bool = False, stride: int = 1) -> Sum:
        """Activate with that norm, and convolve. With `keep_sum`, `value.x` becomes the whole sum."""
        (B, T, *frame), kernel = value.x.shape, self.coder.kernels[name]
        remembered = kernel.shape[2] - stride
        earlier = 0 if self.before is None else remembered
        frames = value.x.new_empty(B, earlier + T, *frame)
        add_and_activate(value, self.coder.gains.get(norm), value.x if keep_sum else None, frames[:, earlier:])
        if self.before is not None:
            frames[:, :earlier] = self.before.pop(name, 0)
        if self.after is not None:
            self.after[name] = F.pad(frames[:, -remembered:], (0,) * 6 + (max(remembered - earlier - T, 0), 0))
        if self.before is None and stride > 1:  # a clip's first frame stays a frame of its own
            return Sum(frames)
        kernel = self.coder.last_taps[name] if self.before is None else kernel
        return Sum(_convolve(frames, kernel, (stride, 1, 1), kernel.shape[3] // 2), self.coder.biases[name])

    def _residual_start(self, name: str, value: Sum) -> tuple[Sum, Tensor]:
        inner = self._causal(f"{name}.conv1", value, f"{name}.norm1", keep_sum=True)
        shortcut = self.coder.kernels.get(f"{name}.conv_shortcut")
        return inner, value.x if shortcut is None else _convolve(value.x, shortcut)

    def _bypass(self, name: str, x: Tensor, shape: torch.Size) -> Tensor:
        """Neighbours in time and space become channels and are averaged, or channels are repeated to make them."""
        (B, T, H, W, C), is_first = x.shape, self.before is None
        t, s = 1 + (f"{name}.time_conv" in self.coder.kernels), 1 + (shape[2] != H)
        if self.coder.decodes:
            copies = x.repeat_interleave(shape[4] * t * s * s // C, dim=-1).view(B, T, H, W, -1, t, s, s)
            copies = copies[..., -1:, :, :] if is_first else copies  # the first frame stays single
            return copies.permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(shape).contiguous()
        x = F.pad(x, (0,) * 6 + (t - 1, 0)) if is_first else x
        neighbours = x.view(B, -1, t, H // s, s, W // s, s, C).permute(0, 1, 3, 5, 7, 2, 4, 6)
        return neighbours.reshape(*shape, -1).mean(-1).contiguous()

    def _attention(self, name: str, value: Sum) -> Sum:
        """One head, within each frame."""
        x, (kernels, biases) = _summed(value), (self.coder.kernels, self.coder.biases)
        normalised = (F.normalize(wide(x), dim=-1) * self.coder.gains[f"{name}.norm"]).to(x.dtype)
        packed = _convolve(normalised, kernels[f"{name}.to_qkv"]).add_(biases[f"{name}.to_qkv"])
        q, k, v = packed.flatten(2, 3).flatten(0, 1)[:, None].chunk(3, dim=-1)
        attended = F.scaled_dot_product_attention(q, k, v)
        return Sum(_convolve(attended.reshape(x.shape), kernels[f"{name}.proj"]), biases[f"{name}.proj"], x)

    def _downsample(self, name: str, value: Sum) -> Sum:
        kernel, bias = self.coder.kernels[f"{name}.resample.1"], self.coder.biases[f"{name}.resample.1"]
        value = Sum(_convolve(_summed(value), kernel, (1, 2, 2), 1), bias)
        in_time = f"{name}.time_conv"
        return self._causal(in_time, value, stride=2) if in_time in self.coder.kernels else value

    def _upsample(self, name: str, value: Sum) -> Sum:
        if f"{name}.time_conv" in self.coder.kernels and self.before is not None:  # the first frame stays single
            pairs = _summed(self._causal(f"{name}.time_conv", value)).unflatten(-1, (2, -1))
            value = Sum(pairs.permute(0, 1, 4, 2, 3, 5).flatten(1, 2).contiguous())
        (B, T, H, W, _), bias = value.x.shape, self.coder.biases[f"{name}.resample.1"]
        phases = _convolve(_summed(value), self.coder.kernels[f"{name}.resample.1"], padding=1)
        # Output (2i + a, 2j + b) is phase (a, b) at (i + a, j + b).
        C = len(bias)
        row, pixel = (W + 1) * 4 * C, 4 * C
        woven = phases.as_strided((B * T, H, 2, W, 2, C), ((H + 1) * row, row, row + 2 * C, pixel, pixel + C, 1))
        return Sum(woven.contiguous().view(B, T, 2 * H, 2 * W, C), bias)


def _ending(weights: Mapping[str, Tensor], kind: str) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in weights.items() if name.endswith(f".{kind}")]


def _channels_last(kernel: Tensor) -> Tensor:
    return kernel.contiguous(memory_format=torch.channels_last_3d)


def _summed(value: Sum) -> Tensor:
    if value.bias is not None or value.residual is not None:
        add_and_activate(value, None, value.x, None)
    return value.x


def _convolve(x: Tensor, kernel: Tensor, stride: tuple[int, int, int] = (1, 1, 1), padding: int = 0) -> Tensor:
    if kernel.shape[2] == 1:
        frames = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), kernel[:, :, 0], None, stride[1:], padding)
        return frames.permute(0, 2, 3, 1).contiguous().unflatten(0, x.shape[:2])
    clips = F.conv3d(x.permute(0, 4, 1, 2, 3), kernel, None, stride, (0, padding, padding))
    return clips.permute(0, 2, 3, 4, 1).contiguous()
