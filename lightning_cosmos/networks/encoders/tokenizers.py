"""Pixels to latents and back."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.encoders.base import Encoder, PretrainedEncoder


@dataclass(kw_only=True)
class Tokenizer(Encoder):
    """Maps 1 + k * `temporal` frames to 1 + k latent frames, each `spatial` times smaller in height and width."""

    channels: ClassVar[int]
    temporal: ClassVar[int]
    spatial: ClassVar[int]

    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        """uint8 pixels to float32 latents."""
        raise NotImplementedError

    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        """Latents to uint8 pixels."""
        raise NotImplementedError

    def latent_size(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        return 1 + (frames - 1) // self.temporal, height // self.spatial, width // self.spatial


def _to_signed(pixels: Tensor) -> Tensor:
    return pixels.float() / 127.5 - 1


def _to_pixels(signed: Tensor) -> Tensor:
    return ((signed.float() + 1) * 127.5).nan_to_num().round().clamp(0, 255).to(torch.uint8)


@dataclass(kw_only=True)
class PixelTokenizer(Tokenizer):
    """Train on the pixels themselves, scaled to [-1, 1]."""

    channels, temporal, spatial = 3, 1, 1

    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        return _to_signed(pixels_BCTHW)

    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        return _to_pixels(latents_BCTHW)


@dataclass(kw_only=True)
class WanTokenizer(PretrainedEncoder, Tokenizer):
    """The Wan2.1 VAE, through diffusers.

    Args:
        source: A diffusers folder or hub id, of the VAE or of a pipeline. By default the module's `pretrained`.
        dtype: The precision that it runs in.
    """

    channels, temporal, spatial = 16, 4, 8

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        folder, config = self._config(sources.locate(source, "vae"), "vae")
        is_wan = (
            config.get("_class_name") in ("AutoencoderKLWan", "AutoencoderKLQwenImage")
            and config.get("z_dim") == self.channels
        )
        require(is_wan, f"{source} holds another model than the Wan2.1 VAE. Give that in --model.tokenizer.source.")
        return optional_import("diffusers").AutoencoderKLWan.from_pretrained(
            folder, torch_dtype=getattr(torch, self.dtype), **self._loading_options(folder)
        )

    def _statistics(self, vae: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        values = torch.tensor([vae.config.latents_mean, vae.config.latents_std], dtype=torch.float32)
        mean, std = values.to(device, non_blocking=True).view(2, -1, 1, 1, 1)
        return mean, std

    # One clip at a time and outside autocast, so that a clip's latents do not depend on its batch or the trainer.

    @torch.no_grad()
    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        device = pixels_BCTHW.device
        vae = self.model(device)
        with torch.autocast(device.type, enabled=False):
            means = [vae.encode(_to_signed(clip).to(vae.dtype)).latent_dist.mean for clip in pixels_BCTHW.split(1)]
        mean, std = self._statistics(vae, device)
        return (torch.cat(means).float() - mean) / std

    @torch.no_grad()
    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        device = latents_BCTHW.device
        vae = self.model(device)
        mean, std = self._statistics(vae, device)
        with torch.autocast(device.type, enabled=False):
            clips = (latents_BCTHW.float() * std + mean).to(vae.dtype).split(1)
            return torch.cat([_to_pixels(vae.decode(clip).sample) for clip in clips])
