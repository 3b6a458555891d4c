"""A run's weights for other people's code."""

from typing import Any, Literal, get_args

import torch
from lightning.pytorch.cli import instantiate_module
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import MODEL_FILE, open_policy, prefix_beside
from lightning_cosmos.modules.start_weights import BASE_KEY, TRAINED_KEY, check_base, stored_parts
from lightning_cosmos.networks import Network
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.weight_files import DIFFUSERS_STEM, EXTRA_FILE, LORA_FILE, write_lora, write_safetensors
from lightning_cosmos.parallel import sharding
from lightning_cosmos.runs.loading import base_source, trained_weights
from lightning_cosmos.runs.policy_exports import POLICY_FILES, write_policy_files
from lightning_cosmos.runs.staging import staged

Format = Literal["diffusers", "lora", "nvidia"]
Precision = Literal["float32", "bfloat16", "float16"]
_NO_NETWORK = "Only a Network, such as CosmosDiT, can be exported, and this checkpoint describes none."
_HAS_PEFT = (
    "This run's network has peft's adapters, whose settings a checkpoint does not record. Inject them as in training, "
    "load the checkpoint's state_dict, and save them with peft."
)

# The formats that are one file: the endings that select them, and the name that the file gets inside a folder.
_FILES = {"lora": ((".safetensors",), LORA_FILE), "nvidia": ((".pt", ".pth"), MODEL_FILE)}


def export_run(
    run: storage.Location,
    out: storage.Location,
    *,
    format: Format | None = None,
    dtype: Precision = "float32",
    ema: bool = True,
    pretrained: storage.Location | None = None,
    overwrite: bool = False,
) -> str:
    """Write a run's weights for diffusers or for NVIDIA's code, as `cosmos export` does. Returns where they are.

    Args:
        run: A run folder or a checkpoint.
        out: A folder, or for `lora` and `nvidia` also a file.
        format: By default `lora` for a `.safetensors` file, `nvidia` for a `.pt` or a policy, else `diffusers`.
        dtype: The precision of the stored weights.
        ema: Use the EMA weights, if there are any.
        pretrained: Where the base model is now, if it has moved.
        overwrite: Replace an earlier export.
    """
    require(format in (None, *get_args(Format)), f"format is {format!r}; use {', '.join(get_args(Format))}.")
    require(dtype in get_args(Precision), f"dtype is {dtype!r}; use {', '.join(map(repr, get_args(Precision)))}.")
    place = storage.normalize(out)
    require(not place.endswith((".ckpt", ".bin")), f"Cannot export to {out}. Give a folder, a .pt or a .safetensors.")
    checkpoint = open_weights(run)
    usual = "nvidia" if POLICY_KEY in checkpoint else "diffusers"
    implied = next((name for name, (endings, _) in _FILES.items() if place.endswith(endings)), usual)
    layout = format or implied
    if layout in _FILES and not place.endswith(_FILES[layout][0]):
        place = storage.join(place, _FILES[layout][1])
    taken = storage.exists(place if layout in _FILES else storage.join(place, "config.json"))
    problem = "exists" if layout in _FILES else "has a config.json"
    require(overwrite or not taken, f"{place} {problem} already. Choose another place, or add --overwrite.")
    for name in POLICY_FILES if POLICY_KEY in checkpoint and layout == "nvidia" and not overwrite else ():
        beside = storage.join(storage.parent(place), prefix_beside(storage.name(place)) + name)
        require(not storage.exists(beside), f"{beside} exists already. Choose another place, or add --overwrite.")

    _write(checkpoint, place, layout, getattr(torch, dtype), ema, pretrained)
    return place


def _write(checkpoint: dict[str, Any], place: str, layout: str, dtype: torch.dtype, ema: bool, pretrained: Any) -> None:
    """From the stored tensors, so that no class of the user's has to be here."""
    stored, parts = checkpoint.get("hyper_parameters", {}), stored_parts(checkpoint)
    require(parts["net"], _NO_NETWORK)
    with torch.device("meta"):  # it only says how to read and write files
        module: Any = instantiate_module(DiffusionModule, parts)
    net, lora = module.net, module.lora
    require(isinstance(net, Network), _NO_NETWORK)
    require(lora or layout != "lora", "This run has no adapters. Use --format diffusers or nvidia.")
    trained = {name: sharding.local_part(weight, None) for name, weight in trained_weights(checkpoint, ema).items()}
    weights = {name.removeprefix("net."): trained.pop(name) for name in list(trained) if name.startswith("net.")}
    require(not any(".base_layer." in name for name in weights), _HAS_PEFT)
    source, known = base_source(checkpoint, pretrained), net.state_dict().keys()
    if source and POLICY_KEY in checkpoint and (files := open_policy(source)):
        source = files.weights
    if layout == "lora":
        changed = {*checkpoint.get(TRAINED_KEY, ()), *checkpoint.get(EMA_KEY, ())}
        others = [name for name in weights if source or name not in known or f"net.{name}" in changed]
        trained |= {f"net.{name}": weights[name] for name in others if not is_adapter(name)}
    notes = {"base_model": storage.redact(source or "")} | ({"extra": EXTRA_FILE} if trained else {})
    if source:
        at_base = storage.normalize(source) in (place, place.removesuffix("/transformer"))
        require(not at_base, f"{place} is the base that this run's checkpoints need. Choose another place.")
        base = net.open_weights(source, module.pretrained_ema).merged(module.pretrained_lora_alpha, source)
        notes["base_fingerprint"] = base.fingerprint()
        check_base(notes["base_fingerprint"], checkpoint[BASE_KEY])
        weights = base.weights | weights
    net.check_weights({k: v for k, v in weights.items() if k in known and not is_adapter(k)}, "this checkpoint")

    def cast(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {k: t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for k, t in tensors.items()}

    folder, file = (storage.parent(place), storage.name(place)) if layout in _FILES else (place, "")
    marker, extra = (file, f"{file}.{EXTRA_FILE}") if file else ("config.json", EXTRA_FILE)
    of_policy = [prefix_beside(file) + name for name in POLICY_FILES if layout == "nvidia"]

    def is_earlier(name: str) -> bool:
        is_shard = not file and name.startswith(DIFFUSERS_STEM)
        return (
            name in (marker, extra) or is_shard or (name in of_policy and storage.exists(f"{folder}/{of_policy[-1]}"))
        )

    with staged(folder, marker, is_earlier) as stage:
        if trained:
            write_safetensors(cast(trained), storage.join(stage, extra))
        target = storage.join(stage, file) if file else stage
        if layout == "lora":
            write_lora(cast({k: v for k, v in weights.items() if is_adapter(k)}), lora, target, **notes)
        else:
            net.write_weights(cast(lora.merge(weights) if lora else weights), layout, target)
        if POLICY_KEY in checkpoint and of_policy:
            write_policy_files(checkpoint, storage.join(stage, prefix_beside(file)), pretrained)
    if POLICY_KEY in checkpoint and not of_policy:
        log.warning(f"the {layout} format has a policy's weights alone. For load_policy, use --format nvidia.")
    if trained:
        beside = storage.redact(storage.join(folder, extra))
        log.warning(f"the {layout} format has no place for {listed(trained)}. They are in {beside}.")
    if layout == "lora" and not source:
        log.warning(
            "this export leaves out the frozen weights that the adapters were trained on, and the run names no "
            "`pretrained` model that holds them. --format diffusers or nvidia writes all weights."
        )
    added = sorted(weights.keys() - known)
    if added or (stored.get("net") or parts["net"])["class_path"] != parts["net"]["class_path"]:
        unused = f", and will not use {listed(added)}" if added else ""
        log.warning(f"other programs read this as a plain {type(net).__name__}, without your subclass's code{unused}.")
