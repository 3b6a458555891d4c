"""Text encoders that take a part of their work from the base model's files."""

import os
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import internals
from lightning_cosmos.contracts import Batch
from lightning_cosmos.errors import require
from lightning_cosmos.modules.inference import Inference
from lightning_cosmos.networks import AnimaTextEncoder, Reason1TextEncoder, T5TextEncoder, TextEncoder
from lightning_cosmos.networks.recognition import ANIMA, has_text_adapter, recognise
from lightning_cosmos.parallel import sharding

_UNPROJECTED = "Set --model.text_encoder.project false, and run `cosmos prepare` again if there is a cache."


class TextPath(Inference):
    _text_encoder: TextEncoder | None = None
    _is_joined = False
    _has_checked_text = False

    @property
    def text_encoder(self) -> TextEncoder | None:
        """Turns captions into embeddings."""
        # At first use, when it is known which weights train. A cache asks for it before any of Lightning's hooks run.
        if not self._is_joined and "net" in self._modules:
            self._join(self._text_encoder)
            self._is_joined = True
        return self._modules.get("text_encoder", self._text_encoder)  # type: ignore[return-value]  # if it is a Module

    @text_encoder.setter
    def text_encoder(self, encoder: TextEncoder | None) -> None:
        self._text_encoder, self._is_joined = encoder, False

    def _join(self, encoder: TextEncoder | None) -> None:
        if isinstance(encoder, Reason1TextEncoder):
            self._use_projection(encoder, self._frozen_projection() if encoder.project else None)
        elif isinstance(encoder, AnimaTextEncoder) and self._base_is_anima() and has_text_adapter(str(self.pretrained)):
            is_gone = encoder.adapter and os.path.isabs(encoder.adapter) and not os.path.exists(encoder.adapter)
            if is_gone or (encoder.adapter is None and encoder.source != self.pretrained):
                encoder.adapter = self.pretrained
        elif isinstance(encoder, T5TextEncoder):  # its embeddings would fit, and mean nothing
            require(not self._base_is_anima(), "The base is Anima, which takes no T5 text. Use --config anima_lora.")

    def _base_is_anima(self) -> bool:
        return self.pretrained is not None and recognise(self.net, self.pretrained) is ANIMA

    def _projection_layer(self) -> Any:
        return (getattr(self.net, "crossattn_proj", None) or [None])[0]

    def _frozen_projection(self) -> dict[str, Tensor] | None:
        layer = self._projection_layer()
        if layer is None or not self.pretrained or any(parameter.requires_grad for parameter in layer.parameters()):
            return None
        base = self._network.open_weights(self.pretrained, self.pretrained_ema)
        own = base._replace(weights={k: v for k, v in base.weights.items() if k.startswith("crossattn_proj.0.")})
        weights = own.merged(self.pretrained_lora_alpha, self.pretrained).weights
        return {name.rpartition(".")[2]: weight for name, weight in weights.items()} or None

    def _use_projection(self, encoder: Reason1TextEncoder, layer: dict[str, Tensor] | None) -> None:
        encoder.use_projection(layer)
        if self._projection_layer() is not None:
            self.net.text_is_projected = layer is not None  # type: ignore[assignment]

    def _projecting_encoder(self) -> Reason1TextEncoder | None:
        encoder = self.text_encoder
        return encoder if isinstance(encoder, Reason1TextEncoder) and encoder.projection else None

    def _check_projection(self) -> None:
        """A checkpoint or merged adapters may have given the network another projection than its base's."""
        encoder, layer = self._projecting_encoder(), self._projection_layer()
        if encoder is None or encoder.projection is None or layer.weight.is_meta:
            return
        for name, whole in encoder.projection.items():
            own = getattr(layer, name)
            parts = sharding.local(own), sharding.local_part(whole, own)
            if not torch.equal(*(part[..., :64].cpu().bfloat16() for part in parts)):
                problem = "The network's crossattn_proj is not that of its base, which the text goes through."
                require(not internals.attached_trainer(self), f"{problem} {_UNPROJECTED}")
                return self._use_projection(encoder, None)

    def embed(self, captions: Any) -> Tensor:
        """(B, tokens, width) on the module's device. Embeddings pass through."""
        if not internals.attached_trainer(self):  # in a run, the first batch checks it
            self._check_projection()
        return self._check_text(super().embed(captions)) if isinstance(captions, Tensor) else super().embed(captions)

    def conditions(self, batch: Batch, count: int) -> tuple[Tensor, dict[str, Any]]:
        """The text embeddings and the extra inputs of a batch of so many samples."""
        text, extra = super().conditions(batch, count)
        if self._projecting_encoder():
            trains = self.training and self._projection_layer().weight.requires_grad
            require(not trains, f"crossattn_proj has been unfrozen, and the text bypasses it. {_UNPROJECTED}")
            if not self._has_checked_text:  # once, as it waits for the GPU
                self._check_projection()
                self._check_text(text)
                self._has_checked_text = True
        return text, extra

    def _check_text(self, text_BLE: Tensor) -> Tensor:
        """T5's embeddings are as wide as projected ones, but they end in rows of zeros."""
        if self._projecting_encoder() and text_BLE.shape[-1] == self._projection_layer().out_features:
            require(
                text_BLE[:, -1].any(-1).all(),
                "These text embeddings are padded with zeros, as T5's are, and Predict2.5 takes Reason1's. Move the "
                "precomputed ones away, so that the captions are encoded.",
            )
        return text_BLE

    def _same_width(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Precomputed embeddings have not been through the projection, and the encoder's have."""
        encoder = self._projecting_encoder()
        if encoder is None or first.shape[-1] == second.shape[-1]:
            return first, second
        if first.shape[-1] > second.shape[-1]:
            return encoder.projected(first).to(second), second
        return first, encoder.projected(second).to(first)
