"""A module's network: starting it from released weights, and leaving them out of LoRA checkpoints."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from lightning_cosmos import internals
from lightning_cosmos.errors import log, require
from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.modules.exported_adapters import adapter_file, start_from, without_adapters
from lightning_cosmos.networks import LoRA, Network, lora_files
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.sources import portable
from lightning_cosmos.parallel import sharding
from lightning_cosmos.storage.recipes import NotDescribable, describe
from lightning_cosmos.storage.redaction import redact

BASE_KEY = "cosmos_lora_base"
TRAINED_KEY = "cosmos_lora_also_trained"  # names of the weights that train beside the adapters
SOURCE_KEY = "cosmos_pretrained"
EXPORT_KEY = "cosmos_export"  # arguments of a plain module that exports the run, with no class of the user's

_PLAIN = Network()


class StartWeights(CosmosModule):
    net: nn.Module
    pretrained: str | None
    pretrained_ema: bool | None
    pretrained_rope_scale: tuple[float, float, float] | None
    pretrained_lora_alpha: float | None
    lora: LoRA | None
    _base: str | None = None  # fingerprint of the pretrained weights, while checkpoints can leave them out
    _in_base: frozenset[str] = frozenset()  # the names that they leave out
    _stored_lora: LoRA | None = None  # of the checkpoint that is being loaded

    @property
    def _network(self) -> Network:
        """Any module may be `net`. One that is no `Network` gets the defaults."""
        return self.net if isinstance(self.net, Network) else _PLAIN

    def init_weights(self, device: torch.device) -> None:
        trainer = internals.attached_trainer(self)
        if trainer:
            self._network.init_seed = trainer.strategy.broadcast(self._network.init_seed)
        if trainer and self.lora and not self.init_from:  # before they take any memory
            self._fast_path.round_frozen(self.net, trainer.precision)
        super().init_weights(device)
        if getattr(trainer, "resuming", None) is False:  # no checkpoint is to come; otherwise the first step checks
            self._network.check_settings()
        reloadable = self.lora and (self._base or not self.init_from and not self.pretrained)
        if reloadable and trainer:
            self._fast_path.round_frozen(self.net, trainer.precision)

    def load_start_weights(self) -> None:
        if self.init_from and self.lora:
            require(self.lora.scale, "lora.alpha is 0, so the adapters would have no effect. Use another.")
        if self.pretrained_rope_scale:
            self._network.set_rope_scale(self.pretrained_rope_scale)
        file, fingerprint = adapter_file(self.init_from) if self.init_from and not self._resumes() else None, None
        if self.pretrained and (self.lora or not self._resumes()):
            base = self._network.load_released(self.pretrained, self.pretrained_ema, self.pretrained_lora_alpha)
            self._predict_as(base.prediction)
            fingerprint = base.fingerprint() if self.lora or file else None
            if self.lora:
                self._base = fingerprint
                self._in_base = frozenset(f"net.{name}" for name in base.weights if name not in base.widened)
                for name in base.widened:
                    self.net.get_parameter(name).requires_grad_()
        if file:
            self._in_base -= start_from(file, self.net, self.state_dict(), self.lora, fingerprint)
            return
        super().load_start_weights()
        if self.lora and (stored := self._stored_lora) and stored.scale != self.lora.scale:
            for name, tensor in self.state_dict().items():
                if name.endswith(".lora_B.weight"):
                    sharding.local(tensor).mul_(stored.scale / self.lora.scale)
            log.info(f"{_other_alpha(stored, self.lora)} Its adapters are converted, so their effect stays the same.")

    def merge_lora(self, files: lora_files.Choice) -> Self:
        """Add LoRA files to the network's weights, for good. To try other strengths, load the module again.

        Args:
            files: In diffusers', peft's, ComfyUI's or kohya's format: one, a list, or a dict of their strengths.
        """
        if self._placed_by is None:
            self.configure_model()
        require(not sharding.fsdp_units(self), "This module is sharded. Load a new one with load_module.")
        self._fast_path.drop()
        changes, parameters = lora_files.combined(files, without_adapters(self.net)), dict(self.net.named_parameters())
        for name in parameters.keys() & changes.names():  # bfloat16 would round a small change away
            parameters[name].data = parameters[name].data.to(torch.promote_types(parameters[name].dtype, torch.float32))
        changes.add_to(self.net.state_dict())
        self._in_base -= {f"net.{name}" for name in changes.names()}
        return self

    def optional_weights(self, checkpoint: Mapping[str, Any]) -> set[str]:
        self._follow(checkpoint)
        self._in_base -= set(checkpoint["state_dict"])  # these replace the base's, so our checkpoints must store them
        if BASE_KEY in checkpoint:
            check_base(self._base, checkpoint[BASE_KEY])
            return set(self._in_base)
        self._base = None
        return {name for name in self.state_dict() if is_adapter(name)}

    def _predict_as(self, prediction: str) -> None:
        """Take the network's output for what the weights that are being loaded have learnt to put out."""

    def _follow(self, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint's weights mean what they did only under the settings that they were trained with."""
        parts = stored_parts(checkpoint)
        self._network.follow(_arguments(parts.get("net")))
        if prediction := stored_prediction(checkpoint):
            self._predict_as(prediction)
        self._stored_lora, lora = None, _arguments(parts.get("lora"))
        if self.lora and "rank" in lora:
            self._stored_lora = replace(self.lora, alpha=lora.get("alpha"))
            require(
                self.lora.rank == lora["rank"],
                f"The checkpoint's adapters have rank {lora['rank']}, and lora.rank is {self.lora.rank}. Set it back, "
                "or merge them with `cosmos export RUN merged` and train new ones on --model.pretrained merged.",
            )

    def init_args(self) -> dict[str, Any]:
        own = {"net": self.net, "pretrained": portable(self.pretrained) if self._base else None}
        return {**super().init_args(), **self._base_and_adapter_args(), **own}

    def _base_and_adapter_args(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("lora", "pretrained_ema", "pretrained_lora_alpha")}

    def _trained_names(self) -> list[str]:
        """Also those that a callback has trained for a while and frozen again."""
        trainer = internals.attached_trainer(self)
        optimizers = trainer.optimizers if trainer else []
        held = [each.state or [p for group in each.param_groups for p in group["params"]] for each in optimizers]
        stepped = {id(parameter) for parameters in held for parameter in parameters}
        return [
            name for name, p in self.named_parameters(remove_duplicate=False) if p.requires_grad or id(p) in stepped
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        source = checkpoint[SOURCE_KEY] = redact(portable(self.pretrained))
        trained = self._trained_names()
        if self._base:
            self._in_base -= set(trained)
            for name in self._in_base:
                del checkpoint["state_dict"][name]
            checkpoint[BASE_KEY] = {"source": source, "fingerprint": self._base}
        elif self.lora:
            checkpoint[TRAINED_KEY] = [name for name in trained if not is_adapter(name)]
        with suppress(NotDescribable):
            checkpoint[EXPORT_KEY] = describe({"net": self._network.export_recipe(), **self._base_and_adapter_args()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        own, optional = self.state_dict(), self.optional_weights(checkpoint)
        if self.lora and (stored := self._stored_lora) and stored.scale != self.lora.scale:
            problem = f"{_other_alpha(stored, self.lora)} That multiplies the adapters' effect by "
            problem += f"{self.lora.scale / stored.scale if stored.scale else float('inf'):g}."
            remedy = "Set it back, or start a new run with --model.init_from, which keeps their effect."
            require(not internals.attached_trainer(self), f"{problem} {remedy}")
            log.warning(problem)  # whoever passes `lora` to `load_module` may want just that
        if BASE_KEY in checkpoint:
            checkpoint["state_dict"] = {**{name: own[name] for name in optional}, **checkpoint["state_dict"]}


def stored_parts(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The network and its adapters as config. 0.1 kept them only among the hyperparameters."""
    stored = checkpoint.get("hyper_parameters", {})
    return checkpoint.get(EXPORT_KEY) or {name: stored.get(name) for name in ("net", "lora", "pretrained_ema")}


def stored_prediction(checkpoint: Mapping[str, Any]) -> str | None:
    """None if the checkpoint does not record its objective."""
    objective = checkpoint.get("hyper_parameters", {}).get("objective")
    return _arguments(objective).get("prediction", "velocity") if objective else None


def _arguments(part: Any) -> Mapping[str, Any]:
    return part.get("init_args", {}) if isinstance(part, Mapping) else {}


def _other_alpha(stored: LoRA, present: LoRA) -> str:
    before, now = (lora.rank if lora.alpha is None else lora.alpha for lora in (stored, present))
    return f"The checkpoint was trained with lora.alpha {before:g}, and it is now {now:g}."


def check_base(fingerprint: str | None, stored: Mapping[str, str]) -> None:
    require(
        fingerprint == stored["fingerprint"],
        f"This checkpoint holds only LoRA adapters for {stored['source']}, and the model has "
        f"{'other weights' if fingerprint else 'no such base'}. Set `pretrained` to that base, `lora` as it was.",
    )
