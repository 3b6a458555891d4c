"""A module's network: starting it from released weights, and leaving them out of LoRA checkpoints."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from lightning_cosmos import internals
from lightning_cosmos.errors import require
from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.networks import LoRA, Network
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.sources import portable
from lightning_cosmos.storage.recipes import NotDescribable, describe
from lightning_cosmos.storage.redaction import redact

BASE_KEY = "cosmos_lora_base"
SOURCE_KEY = "cosmos_pretrained"
EXPORT_KEY = "cosmos_export"  # arguments of a plain module that exports the run, with no class of the user's

_PLAIN = Network()


class StartWeights(CosmosModule):
    net: nn.Module
    pretrained: str | None
    pretrained_ema: bool | None
    lora: LoRA | None
    _base: str | None = None  # fingerprint of the pretrained weights, while checkpoints can leave them out
    _in_base: frozenset[str] = frozenset()  # the names that they leave out

    @property
    def _network(self) -> Network:
        """Any module may be `net`. One that is no `Network` gets the defaults."""
        return self.net if isinstance(self.net, Network) else _PLAIN

    def init_weights(self, device: torch.device) -> None:
        trainer = internals.attached_trainer(self)
        if trainer:
            self._network.init_seed = trainer.strategy.broadcast(self._network.init_seed)
        super().init_weights(device)
        reloadable = self.lora and (self._base or not self.init_from and not self.pretrained)
        if reloadable and trainer:
            self._fast_path.round_frozen(self.net, trainer.precision)

    def load_start_weights(self) -> None:
        if self.pretrained and (self.lora or not self._resumes()):
            base = self._network.load_released(self.pretrained, self.pretrained_ema)
            if self.lora:
                self._base = base.fingerprint()
                self._in_base = frozenset(f"net.{name}" for name in base.weights if name not in base.widened)
                for name in base.widened:
                    self.net.get_parameter(name).requires_grad_()
        super().load_start_weights()

    def optional_weights(self, checkpoint: Mapping[str, Any]) -> set[str]:
        self._in_base -= set(checkpoint["state_dict"])  # these replace the base's, so our checkpoints must store them
        if BASE_KEY in checkpoint:
            check_base(self._base, checkpoint[BASE_KEY])
            return set(self._in_base)
        self._base = None
        return {name for name in self.state_dict() if is_adapter(name)}

    def init_args(self) -> dict[str, Any]:
        own = {"net": self.net, "lora": self.lora, "pretrained_ema": self.pretrained_ema}
        return {**super().init_args(), **own, "pretrained": portable(self.pretrained) if self._base else None}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        source = checkpoint[SOURCE_KEY] = redact(portable(self.pretrained))
        if self._base:
            self._in_base -= {name for name, parameter in self.named_parameters() if parameter.requires_grad}
            for name in self._in_base:
                del checkpoint["state_dict"][name]
            checkpoint[BASE_KEY] = {"source": source, "fingerprint": self._base}
        with suppress(NotDescribable):
            parts = {"net": self._network.export_recipe(), "lora": self.lora, "pretrained_ema": self.pretrained_ema}
            checkpoint[EXPORT_KEY] = describe(parts)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        own, optional = self.state_dict(), self.optional_weights(checkpoint)
        if BASE_KEY in checkpoint:
            checkpoint["state_dict"] = {**{name: own[name] for name in optional}, **checkpoint["state_dict"]}


def check_base(fingerprint: str | None, stored: Mapping[str, str]) -> None:
    require(
        fingerprint == stored["fingerprint"],
        f"This checkpoint holds only LoRA adapters for {stored['source']}, and the model has "
        f"{'other weights' if fingerprint else 'no such base'}. Set `pretrained` to that base, `lora` as it was.",
    )
