"""Pixels to latents and back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.encoders.base import Encoder, PretrainedEncoder
from lightning_cosmos.networks.encoders.pixels import to_pixels, to_signed
from lightning_cosmos.networks.encoders.wan_vae import SPATIAL, TEMPORAL, WanVAE


@dataclass(kw_only=True)
class Tokenizer(Encoder):
    """Maps 1 + k * `temporal` frames to 1 + k latent frames, each `spatial` times smaller in height and width."""

    channels: ClassVar[int]
    temporal: ClassVar[int]
    spatial: ClassVar[int]

    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        """uint8 pixels to float32 latents."""
        raise NotImplementedError

    def encode_after_black(self, pixels_BCTHW: Tensor, frames: int) -> Tensor:
        """As if the clips began with so many more black frames, which make whole latent frames."""
        return self.encode(torch.nn.functional.pad(pixels_BCTHW, (0, 0, 0, 0, frames, 0)) if frames else pixels_BCTHW)

    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        """Latents to uint8 pixels."""
        raise NotImplementedError

    def latent_size(self, frames: int, height: int, width: int) -> tuple[int, int, int]:
        return 1 + (frames - 1) // self.temporal, height // self.spatial, width // self.spatial


@dataclass(kw_only=True)
class PixelTokenizer(Tokenizer):
    """Train on the pixels themselves, scaled to [-1, 1]."""

    channels, temporal, spatial = 3, 1, 1

    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        return to_signed(pixels_BCTHW)

    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        return to_pixels(latents_BCTHW)


@dataclass(kw_only=True)
class WanTokenizer(PretrainedEncoder, Tokenizer):
    """The Wan2.1 VAE, or Qwen-Image's, which is built alike. diffusers reads the files, and our own code runs them.

    Args:
        source: A diffusers folder or hub id, of the VAE or of a pipeline. By default the module's `pretrained`.
        dtype: The precision that it runs in.
        memory_gib: Its working memory. Larger batches and longer clips take several passes, with the same result.
    """

    channels, temporal, spatial = 16, TEMPORAL, SPATIAL
    memory_gib: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.memory_gib > 0, f"WanTokenizer: memory_gib is {self.memory_gib}; use more than 0.")
        self._vae: WanVAE | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_vae": None}

    def fingerprint(self) -> str:
        name, settings = json.loads(super().fingerprint())
        del settings["memory_gib"]
        return json.dumps([name, settings], sort_keys=True)

    def unload(self) -> None:
        super().unload()
        self._vae = None

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        folder, config = self._config(sources.locate(source, "vae"), "vae")
        self._check_kind(config, source)
        diffusers = optional_import("diffusers")
        with _without_progress_bar(diffusers.utils.logging):
            return diffusers.AutoencoderKLWan.from_pretrained(
                folder, torch_dtype=getattr(torch, self.dtype), **self._loading_options(folder)
            )

    def _check_kind(self, config: dict[str, Any], source: str) -> None:
        is_wan = config.get("_class_name") in ("AutoencoderKLWan", "AutoencoderKLQwenImage")
        is_newer = config.get("is_residual") or config.get("patch_size")
        other = " For Wan2.2's, set --model.tokenizer to Wan22Tokenizer." if is_wan and is_newer else ""
        require(
            is_wan and config.get("z_dim") == self.channels and not is_newer,
            f"{source} holds another model than the Wan2.1 VAE. Give that in --model.tokenizer.source.{other}",
        )

    @contextmanager
    def _running(self, device: torch.device) -> Iterator[WanVAE]:
        model = self.model(device)
        if self._vae is None or self._vae.model is not model or self._vae.device != device:
            self._vae = WanVAE(model)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):  # latents must not depend on the trainer
            yield self._vae

    def encode(self, pixels_BCTHW: Tensor) -> Tensor:
        frames = 1 + (pixels_BCTHW.shape[2] - 1) // TEMPORAL * TEMPORAL
        with self._running(pixels_BCTHW.device) as vae:
            return vae.encode(pixels_BCTHW[:, :, :frames], self.memory_gib * 2**30)

    def encode_after_black(self, pixels_BCTHW: Tensor, frames: int) -> Tensor:
        if type(self).encode is not WanTokenizer.encode:
            return super().encode_after_black(pixels_BCTHW, frames)
        with self._running(pixels_BCTHW.device) as vae:
            return vae.encode(pixels_BCTHW, self.memory_gib * 2**30, frames)

    def decode(self, latents_BCTHW: Tensor) -> Tensor:
        with self._running(latents_BCTHW.device) as vae:
            return vae.decode(latents_BCTHW, self.memory_gib * 2**30)


@dataclass(kw_only=True)
class Wan22Tokenizer(WanTokenizer):
    """The Wan2.2 VAE, which Cosmos 3 uses. It shrinks height and width by 16.

    Args:
        source: A diffusers folder or hub id, of the VAE or of a pipeline. By default the module's `pretrained`.
        dtype: The precision that it runs in.
        memory_gib: Its working memory. Larger batches and longer clips take several passes, with the same result.
    """

    spatial = 2 * SPATIAL

    @property
    def channels(self) -> int:  # type: ignore[override]
        """48 in the released one."""
        require(self.source, "Wan22Tokenizer needs a source: a local folder or a Hugging Face id.")
        if self._model is not None:
            return self._model.config.z_dim
        config = self._config(sources.locate(str(self.source), "vae"), "vae")[1]
        self._check_kind(config, str(self.source))
        return config["z_dim"]

    def _check_kind(self, config: dict[str, Any], source: str) -> None:
        require(
            config.get("_class_name") == "AutoencoderKLWan" and config.get("patch_size") == 2,
            f"{source} holds another model than the Wan2.2 VAE. Give that in --model.tokenizer.source.",
        )


@contextmanager
def _without_progress_bar(logging: Any) -> Iterator[None]:
    """diffusers draws one for a model in shards, even into a log file. The switch is the whole process's."""
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()
