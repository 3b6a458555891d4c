"""Whole clips through the Wan2.1 or Wan2.2 VAE, in as few passes as a memory budget allows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import wide
from lightning_cosmos.networks.encoders.pixels import to_pixels, to_signed
from lightning_cosmos.networks.encoders.wan_layers import Coder, History, Pass

TEMPORAL, SPATIAL = 4, 8
_LIVE_TENSORS = 5  # at full resolution, in a residual block
_HISTORY_STEPS = 2  # what the convolutions remember weighs about as much as so many latent frames at work


class WanVAE:
    """Runs the weights of diffusers' `AutoencoderKLWan`. Latents are the posterior's mean, normalised."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self._patch = model.config.patch_size or 1  # Wan2.2 turns 2 x 2 pixels into channels first
        statistics = torch.tensor([model.config.latents_mean, model.config.latents_std], device=self.device)
        self._mean, self._std = statistics.unbind()
        self._black: dict[tuple[int, ...], tuple[Tensor, History]] = {}

    @functools.cached_property
    def _encoder(self) -> Coder:
        return Coder(self.model.encoder.state_dict(), False, self.model.config.is_residual)

    @functools.cached_property
    def _decoder(self) -> Coder:
        return Coder(self.model.decoder.state_dict(), True, self.model.config.is_residual)

    def encode(self, pixels_BCTHW: Tensor, budget: float, black_frames: int = 0) -> Tensor:
        """The clips follow so many black frames, 0 or 1 + 4k, whose latents come first. `budget` is in bytes."""
        (B, C, T, H, W), start, history = pixels_BCTHW.shape, [], None
        if black_frames:
            if (key := (C, black_frames, H, W)) not in self._black:  # they are the same for every clip
                passes = list(self._passes(self._encoder, pixels_BCTHW.new_zeros(1, *key), 1, None, self._signed, True))
                self._black = {key: (torch.cat([output for output, _ in passes], 1), passes[-1][1] or {})}
            start, history = [self._black[key][0].expand(B, -1, -1, -1, -1)], self._black[key][1]
        clips, steps = self._share(self._encoder, budget, -(-T // TEMPORAL), H * W // self._patch**2)
        rest = [
            torch.cat([output for output, _ in self._passes(self._encoder, some, steps, history, self._signed)], 1)
            for some in (pixels_BCTHW.split(clips) if T else ())
        ]
        moments = _pointwise(self.model.quant_conv, torch.cat([*start, *([torch.cat(rest)] if rest else [])], 1))
        return ((moments[..., : len(self._mean)] - self._mean) / self._std).permute(0, 4, 1, 2, 3).contiguous()

    def decode(self, latents_BCTHW: Tensor, budget: float) -> Tensor:
        B, _, T, H, W = latents_BCTHW.shape
        clips, steps = self._share(self._decoder, budget, T, H * W * SPATIAL**2)
        size = (1 + (T - 1) * TEMPORAL, H * SPATIAL * self._patch, W * SPATIAL * self._patch)
        pixels = latents_BCTHW.new_empty((B, 3, *size), dtype=torch.uint8)
        for some, target in zip(latents_BCTHW.split(clips), pixels.split(clips), strict=True):
            for signed, _ in self._passes(self._decoder, some, steps, None, self._unnormalised):
                target[:, :, : signed.shape[1]] = self._pixels(signed)
                target = target[:, :, signed.shape[1] :]
        return pixels

    def _signed(self, pixels_BTHWC: Tensor) -> Tensor:
        (B, T, H, W, C), p = pixels_BTHWC.shape, self._patch
        patches = pixels_BTHWC.reshape(B, T, H // p, p, W // p, p, C).permute(0, 1, 2, 4, 6, 5, 3)
        return to_signed(patches.flatten(4))

    def _pixels(self, signed_BTHWC: Tensor) -> Tensor:
        (B, T, H, W, _), p = signed_BTHWC.shape, self._patch
        patches = to_pixels(signed_BTHWC).unflatten(4, (-1, p, p))
        return patches.permute(0, 4, 1, 2, 6, 3, 5).reshape(B, -1, T, H * p, W * p)

    def _unnormalised(self, latents_BTHWC: Tensor) -> Tensor:
        return _pointwise(self.model.post_quant_conv, wide(latents_BTHWC) * self._std + self._mean)

    @staticmethod
    def _share(coder: Coder, budget: float, steps: int, pixels: int) -> tuple[int, int]:
        """The clips of one pass, and its latent frames. Time is cut only if one clip is too much."""
        width = len(coder.gains["norm_out"] if coder.decodes else coder.biases["conv_in"])
        room = int(budget // (_LIVE_TENSORS * TEMPORAL * pixels * width * coder.dtype.itemsize))
        return max(room // (steps + _HISTORY_STEPS), 1), max(room - _HISTORY_STEPS, 1)

    @staticmethod
    def _passes(
        coder: Coder,
        x_BCTHW: Tensor,
        steps: int,
        history: History | None,
        prepare: Callable[[Tensor], Tensor],
        continues: bool = False,
    ) -> Iterator[tuple[Tensor, History | None]]:
        done, frames = 0, x_BCTHW.shape[2]
        history = None if history is None else dict(history)  # a pass uses it up
        while done < frames:
            count = 1 if history is None else steps * (1 if coder.decodes else TEMPORAL)
            one = Pass(coder, history, continues or done + count < frames)
            output = one(prepare(x_BCTHW[:, :, done : done + count].permute(0, 2, 3, 4, 1)))
            done, history = done + count, one.after
            yield output, history


def _pointwise(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight.flatten(1).to(x.dtype), layer.bias.to(x.dtype))
