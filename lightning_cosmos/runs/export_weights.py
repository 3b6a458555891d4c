"""The tensors that an export is made of: a run's over its base's, and any LoRA files on top."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.cli import instantiate_module
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.diffusion.sampling import AS_PRETRAINED
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.modules.start_weights import (
    BASE_KEY,
    SOURCE_KEY,
    TRAINED_KEY,
    check_base,
    stored_parts,
    stored_prediction,
)
from lightning_cosmos.networks import (
    AnimaTextEncoder,
    Cosmos3DiT,
    Cosmos3TextEncoder,
    CosmosDiT,
    LoRA,
    Network,
    lora_files,
    sources,
)
from lightning_cosmos.networks.cosmos3.folder import BaseFolder
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.recognition import (
    ANIMA,
    by_shapes,
    has_text_adapter,
    named_release,
    network_of,
    recognise,
    text_adapter_entries,
)
from lightning_cosmos.networks.weight_changes import WeightChanges
from lightning_cosmos.parallel import sharding
from lightning_cosmos.runs.folder import flatten
from lightning_cosmos.runs.loading import base_source, trained_weights
from lightning_cosmos.storage.recipes import class_path

Tensors = dict[str, Tensor]

_NO_NETWORK = "Only a Network, such as CosmosDiT, can be exported, and this checkpoint describes none."
_HAS_PEFT = (
    "This run's network has peft's adapters, whose settings a checkpoint does not record. Inject them as in training, "
    "load the checkpoint's state_dict, and save them with peft."
)


@dataclass
class ExportWeights:
    net: Network  # on the meta device: it only says how to read and write files
    source: str | None = None  # of `base`
    base: Pretrained = Pretrained({}, {})
    lora: LoRA | None = None
    own: Tensors = field(default_factory=dict)  # the network's in the checkpoint, adapters included
    changed: Collection[str] = ()  # those of them, besides adapters, that a LoRA file's base lacks
    outside: Tensors = field(default_factory=dict)  # the module's other weights
    is_subclass: bool = False
    text_adapter: str | None = None  # where Anima's is
    pipeline: str | None = None  # the folder with the rest of Cosmos 3, which its export copies
    system_prompt: bool | None = None  # whether that run trained with one
    templates: bool = True  # and with the sentences on length and size

    def of_the_text_path(self) -> Tensors:
        """What a single file of Anima holds beside the network. Other programs know the model by it."""
        if self.text_adapter is None:
            return {}
        remedy = "Give Anima's pipeline or single file in --pretrained."
        try:
            entries = text_adapter_entries(self.text_adapter)
        except (InputError, OSError) as error:
            raise InputError(f"Anima's text adapter cannot be read ({error}). {remedy}") from error
        require(entries, f"{storage.redact(self.text_adapter)} holds no text adapter. {remedy}")
        return entries

    def base_folder(self, format: str) -> BaseFolder | None:
        """What an export of Cosmos 3 in this format is a copy of, if anything."""
        if not isinstance(self.net, Cosmos3DiT):
            return None
        remedy = "Use --format diffusers, which NVIDIA's code reads too, or for adapters --format lora."
        require(format in ("diffusers", "lora"), f"Cosmos 3 has no {format} format. {remedy}")
        if format == "lora" or not self.pipeline:
            return None
        is_gone = os.path.isabs(self.pipeline) and not os.path.exists(self.pipeline)
        require(
            not is_gone, f"The text tower and the VAE are in {self.pipeline}, which is gone. Give --pretrained PATH"
        )
        folder = BaseFolder(self.pipeline)
        self.net.check_base(folder.config, self.pipeline)
        return folder

    def whole(self, files: lora_files.Choice) -> Tensors:
        """The network's, with all adapters merged."""
        weights = self.base.weights | self.own
        merged = self.lora.merge(weights) if self.lora else weights
        changes = lora_files.combined(files, self._without_adapters())
        merged |= {name: merged[name].to(torch.float32, copy=True) for name in changes.names()}
        changes.add_to(merged)
        return merged

    def adapters(self, files: lora_files.Choice, format: str) -> tuple[WeightChanges, Tensors]:
        """What goes in a LoRA file of that format, and the module's weights that it has no place for."""
        changes, weights = WeightChanges(), self._without_adapters()
        for layer in (name.removesuffix(".lora_A.weight") for name in self.own if name.endswith(".lora_A.weight")):
            pair = self.own[f"{layer}.lora_A.weight"], self.own[f"{layer}.lora_B.weight"]
            changes.include(WeightChanges({f"{layer}.weight": pair}), self.lora.scale if self.lora else 1.0)
        left = {name: self.own[name] for name in self.changed}
        if format != "lora":
            of_base = [name for name in left if name in self.base.weights and name not in self.base.widened]
            changes.differences = {name: left.pop(name).float() - self.base.weights[name].float() for name in of_base}
        changes.include(lora_files.combined(files, weights))
        changes = changes.factored(weights)
        if format == "lora":
            left |= {name: weights[name] + changes.differences.pop(name) for name in list(changes.differences)}
        return changes, self.outside | {f"net.{name}": tensor for name, tensor in left.items()}

    def _without_adapters(self) -> Tensors:
        return {name: tensor for name, tensor in (self.base.weights | self.own).items() if not is_adapter(name)}


def of_a_model(source: str) -> ExportWeights:
    net = network_of(source)
    base = net.open_weights(source, None).merged(None, source)
    net.prediction = base.prediction
    net.check_settings()
    net.check_weights(base.weights, source, base.name_in_file)
    if isinstance(net, Cosmos3DiT):
        return ExportWeights(net, sources.portable(source), base, pipeline=sources.portable(source))
    release = recognise(net, source)
    net.release = release.name if release else None
    adapter = source if release is ANIMA and has_text_adapter(source) else None
    return ExportWeights(net, sources.portable(source), base, text_adapter=adapter)


def of_a_run(checkpoint: dict[str, Any], ema: bool, pretrained: storage.Location | None) -> ExportWeights:
    """From the stored tensors, so that no class of the user's has to be here."""
    stored, parts = checkpoint.get("hyper_parameters", {}), stored_parts(checkpoint)
    require(parts["net"], _NO_NETWORK)
    with torch.device("meta"):
        module: Any = instantiate_module(DiffusionModule, parts)
    require(isinstance(module.net, Network), _NO_NETWORK)
    module.net.prediction = stored_prediction(checkpoint) or "velocity"
    outside = {name: sharding.local_part(weight, None) for name, weight in trained_weights(checkpoint, ema).items()}
    own = {name.removeprefix("net."): outside.pop(name) for name in list(outside) if name.startswith("net.")}
    require(not any(".base_layer." in name for name in own), _HAS_PEFT)
    source, known, base = base_source(checkpoint, pretrained), module.net.state_dict().keys(), Pretrained({}, {})
    if source and POLICY_KEY in checkpoint and (files := open_policy(source)):
        source = files.weights
    if source:
        base = module.net.open_weights(source, module.pretrained_ema).merged(module.pretrained_lora_alpha, source)
        check_base(base.fingerprint(), checkpoint[BASE_KEY])
    plain = {name: tensor for name, tensor in (base.weights | own).items() if name in known and not is_adapter(name)}
    module.net.check_weights(plain, "this checkpoint")
    trained = {*checkpoint.get(TRAINED_KEY, ()), *checkpoint.get(EMA_KEY, ())}
    changed = [
        name for name in own if not is_adapter(name) and (source or name not in known or f"net.{name}" in trained)
    ]
    is_subclass = (stored.get("net") or parts["net"])["class_path"] != parts["net"]["class_path"]
    adapter = _text_adapter(stored, pretrained)
    if isinstance(module.net, CosmosDiT):
        module.net.release = ANIMA.name if adapter else _release_of(module.net, checkpoint, source)
    weights = ExportWeights(module.net, source, base, module.lora, own, changed, outside, is_subclass, adapter)
    if isinstance(module.net, Cosmos3DiT):
        encoder = _encoder_arguments(stored, Cosmos3TextEncoder)
        holder = pretrained or encoder.get("source") or checkpoint.get(SOURCE_KEY)
        weights.pipeline, weights.system_prompt = holder and os.fspath(holder), encoder.get("system_prompt")
        weights.templates = encoder.get("templates", True)
    return weights


def _release_of(net: CosmosDiT, checkpoint: dict[str, Any], base: str | None) -> str | None:
    """What the run is sampled as, or else what it started from. Without adapters, only that one's name is at hand."""
    name = flatten(checkpoint.get("hyper_parameters", {})).get("objective.sample_as")
    if name and name != AS_PRETRAINED:
        return named_release(name).name
    called = checkpoint.get(SOURCE_KEY)
    release = recognise(net, base) if base else by_shapes(net, called) if called else None
    return release.name if release else None


def _encoder_arguments(arguments: dict[str, Any], kind: type) -> dict[str, Any]:
    """Those of the module's text encoder, if it is of this kind."""
    encoder = arguments.get("text_encoder")
    return encoder["init_args"] if isinstance(encoder, dict) and encoder.get("class_path") == class_path(kind) else {}


def _text_adapter(arguments: dict[str, Any], pretrained: storage.Location | None) -> str | None:
    if not (encoder := _encoder_arguments(arguments, AnimaTextEncoder)):
        return None
    holder = encoder.get("adapter") or encoder.get("source")
    return os.fspath(pretrained) if pretrained and not os.path.exists(holder or "") else holder
