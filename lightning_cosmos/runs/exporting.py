"""A run's weights for other people's code."""

from typing import Literal, get_args

import torch

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.predict import export
from lightning_cosmos.runs.loading import load_module
from lightning_cosmos.storage.redaction import redact

Format = Literal["diffusers", "lora", "nvidia"]
Precision = Literal["float32", "bfloat16", "float16"]

# The formats that are one file: the endings that select them, and the name that the file gets inside a folder.
_FILES = {"lora": ((".safetensors",), export.LORA_FILE), "nvidia": ((".pt", ".pth"), "model.pt")}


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
        format: By default `lora` for a `.safetensors` file, `nvidia` for a `.pt`, and otherwise `diffusers`.
        dtype: The precision of the stored weights.
        ema: Use the averaged weights, if there are any.
        pretrained: Where the base model is now, if it has moved.
        overwrite: Replace an earlier export.
    """
    require(format in (None, *get_args(Format)), f"format is {format!r}; use {', '.join(get_args(Format))}.")
    require(dtype in get_args(Precision), f"dtype is {dtype!r}; use {', '.join(map(repr, get_args(Precision)))}.")
    place = storage.normalize(out)
    require(not place.endswith((".ckpt", ".bin")), f"Cannot export to {out}. Give a folder, a .pt or a .safetensors.")
    implied = next((name for name, (endings, _) in _FILES.items() if place.endswith(endings)), "diffusers")
    layout = format or implied
    if layout in _FILES and not place.endswith(_FILES[layout][0]):
        place = storage.join(place, _FILES[layout][1])
    taken = storage.exists(place if layout in _FILES else storage.join(place, "config.json"))
    problem = "exists" if layout in _FILES else "has a config.json"
    require(overwrite or not taken, f"{place} {problem} already. Choose another place, or add --overwrite.")

    module = load_module(run, ema=ema, pretrained=pretrained)
    if not isinstance(module.net, CosmosDiT):
        raise InputError(f"Only a CosmosDiT can be exported, and this run has a {type(module.net).__name__}.")
    weights = module.net.state_dict()
    if module.lora is not None and layout != "lora":
        weights = module.lora.merge(weights)
    weights = {name: tensor.to(getattr(torch, dtype)) for name, tensor in weights.items()}
    if layout == "diffusers":
        export.write_diffusers(weights, module.net.config, place)
    elif layout == "nvidia":
        export.write_native(weights, module.net.config, place)
    elif module.lora is None:
        raise InputError("This run trained all weights, so it has no adapters. Use --format diffusers or nvidia.")
    else:
        export.write_lora(weights, module.lora, place, redact(module.pretrained or ""))
    return place
