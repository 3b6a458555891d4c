"""LoRA files as diffusers, peft, ComfyUI, diffusion-pipe and kohya's scripts write and read them."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, explained, listed, log, require
from lightning_cosmos.networks import sources, state_dicts
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.predict.layouts import native_name
from lightning_cosmos.networks.weight_changes import WeightChanges
from lightning_cosmos.networks.weight_files import (
    EXPORT_VERSION_KEY,
    EXTRA_FILE,
    LORA_FILE,
    read_weights,
    write_safetensors,
)
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.redaction import redact

FORMATS = ("lora", "comfyui", "kohya")
PEFT_FILE = "adapter_model.safetensors"
Choice = Location | Sequence[Location] | Mapping[Any, float]  # FILE or FILE:STRENGTH, several, or strengths by file

_PEFT_SETTINGS = "adapter_config.json"
_ROLES = {"lora_A.weight": "down", "lora_down.weight": "down", "lora.down.weight": "down", "alpha": "alpha"}
_ROLES |= {"lora_B.weight": "up", "lora_up.weight": "up", "lora.up.weight": "up"}
_ROLES |= {"diff": "diff", "diff_b": "diff_b", "weight": "weight", "bias": "bias"}
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_PREFIX = re.compile(r"(base_model|diffusion_model|lora_transformer|lora_unet|model|net|transformer)_")
_OF_THE_TEXT_PATH = re.compile(r"(?<![^._])(lora_te\d*|text_encoders?|text_conditioner|llm_adapter)[._]")
_OTHER_METHODS = {"dora_scale": "DoRA", "hada_": "LoHa", "lokr_": "LoKr", "oft_": "OFT", "lora_mid": "LoCon"}


class LoRAFile(NamedTuple):
    """Under the network's own names."""

    name: str
    changes: WeightChanges
    wholes: dict[str, Tensor]  # weights that replace the network's
    outside: dict[str, Tensor]  # of the module that it was exported from, beside the network
    notes: Mapping[str, Any]  # ours, if it is our export


def strengths(choice: Choice) -> list[tuple[str, float]]:
    files = [choice] if isinstance(choice, str | os.PathLike) else choice
    found = list(files.items()) if isinstance(files, Mapping) else [_with_strength(os.fspath(each)) for each in files]
    for file, strength in found:
        require(math.isfinite(strength), f"The strength of {redact(str(file))} is {strength}. Give a finite number.")
    return [(os.fspath(file), float(strength)) for file, strength in found]


def _with_strength(text: str) -> tuple[str, float]:
    file, _, last = text.rpartition(":")
    if not file or os.path.exists(text):
        return text, 1.0
    with suppress(ValueError):
        return file, float(last)
    require(not file.endswith(".safetensors"), f"The strength of {redact(file)} is {last!r}. Give a number, as in :0.8")
    return text, 1.0


def combined(choice: Choice, weights: Mapping[str, Tensor]) -> WeightChanges:
    """What the chosen files, each at its strength, add to a network's whole weights, which exclude adapters."""
    total = WeightChanges()
    for source, strength in strengths(choice):
        file = read_lora(source, weights)
        require(not file.outside, f"{file.name} also holds {listed(file.outside)}, outside the network. Use its run.")
        if (trained_on := file.notes.get("base_fingerprint")) and trained_on != _fingerprint(weights):
            log.warning(f"{file.name} was trained on other weights than this model's: {file.notes.get('base_model')}")
        replaced = {name: whole.float() - weights[name].detach().cpu() for name, whole in file.wholes.items()}
        total.include(file.changes, strength)
        total.include(WeightChanges(differences=replaced), strength)
    return total


def _fingerprint(weights: Mapping[str, Tensor]) -> str:
    return Pretrained({}, {name: each.detach().flatten()[:64].cpu() for name, each in weights.items()}).fingerprint()


def read_lora(source: str, weights: Mapping[str, Tensor]) -> LoRAFile:
    """A file or its folder, in any of the formats, for a network that has weights of these names and shapes."""
    path, shown = _file_in(source), redact(source)
    stored, notes = read_weights(path)
    layers, settings = _by_layer(stored, shown), _peft_settings(source, path, stored, notes)
    spellings = {
        spelt.removesuffix(".weight").replace(".", "_"): name.removesuffix(".weight")
        for name in weights
        if name.endswith(".weight")
        for spelt in (native_name(name), name)
    }
    found = {stem: _layer_called(stem, spellings) for stem in layers}
    of_text = [stem for stem, layer in found.items() if layer is None and _OF_THE_TEXT_PATH.search(stem)]
    strange = [stem for stem, layer in found.items() if layer is None and stem not in of_text]
    require(not strange, f"{shown} adapts {listed(strange, 2)}, which this model lacks. Use the model it was made for.")
    require(any(found.values()), f"{shown} adapts only the text encoder, and such adapters are not applied.")
    if of_text:
        log.warning(f"{shown} also adapts the text encoder ({listed(of_text, 1)}). That part is not applied.")

    file = LoRAFile(shown, WeightChanges(), {}, {}, notes if EXPORT_VERSION_KEY in notes else {})
    seen: dict[str, str] = {}
    for stem, layer in found.items():
        if layer is not None:
            require(seen.setdefault(layer, stem) == stem, f"{shown} has both {seen[layer]} and {stem}. Keep one.")
            _take(file, layer, layers[stem], settings)
    _take_extra(file, source, path)
    _check_shapes(file, weights)
    return file


def _file_in(source: str) -> Path:
    path = sources.locate(source, "adapters")
    if not path.is_dir():
        return path
    files = sorted(file.name for file in path.glob("*.safetensors") if not file.name.endswith(EXTRA_FILE))
    files = [name for name in (LORA_FILE, PEFT_FILE) if name in files][:1] or files
    require(files, f"{redact(source)} holds no LoRA file. Give a .safetensors file; `cosmos export` writes a run's.")
    require(len(files) == 1, f"{redact(source)} holds several files ({listed(files, 3)}). Name one.")
    return path / files[0]


def _beside(source: str, path: Path, name: str, is_expected: bool) -> Path | None:
    """A remote file was downloaded without its neighbours."""
    before, found, after = source.rpartition(path.name)
    with suppress(InputError):
        if found and (is_expected or (not storage.is_local(source) and storage.exists(before + name + after))):
            return sources.locate(before + name + after)
    return path.with_name(name) if path.with_name(name).exists() else None


def _by_layer(stored: Any, shown: str) -> dict[str, dict[str, Tensor]]:
    """Each layer's tensors by their role, under the layer's name as the file spells it."""
    is_flat = isinstance(stored, dict) and all(isinstance(value, Tensor) for value in stored.values())
    require(is_flat, f"{shown} is no LoRA file. For a training run, `cosmos export RUN lora.safetensors` writes one.")
    for mark, method in _OTHER_METHODS.items():
        remedy = "Merge them with the program that made them, and give the result as the pretrained model."
        require(not any(f".{mark}" in key for key in stored), f"{shown} holds {method} adapters, not LoRA. {remedy}")
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in state_dicts.unwrapped(stored, shown).items():
        stem, ending = match.groups() if (match := _KEY.fullmatch(key)) else (key, "")
        layers[stem][_ROLES.get(ending, ending)] = tensor
    require(
        any(role in ("down", "up", "diff", "diff_b") for parts in layers.values() for role in parts),
        f"{shown} holds no LoRA adapters. If it is a model's weights, give it in --model.pretrained, or as RUN.",
    )
    for stem, parts in layers.items():
        require("" not in parts, f"{shown} holds {stem}, which is no part of a LoRA adapter. Check the file.")
        is_finite = all(tensor.float().isfinite().all() for tensor in parts.values())
        require(is_finite, f"{shown} has NaN or infinity in {stem}. Use a file from before its training diverged.")
    return layers


def _peft_settings(source: str, path: Path, keys: Iterable[str], notes: Mapping[str, Any]) -> dict[str, Any]:
    """peft's LoraConfig, which diffusers keeps in the file's header, and peft in a file of its own."""
    text, is_pefts = notes.get("lora_adapter_metadata"), path.stem == Path(PEFT_FILE).stem
    if not text and is_pefts and (file := _beside(source, path, _PEFT_SETTINGS, is_expected=True)):
        text = file.read_bytes()
    if not text and any(key.startswith("base_model.") or ".lora_A.default." in key for key in keys):
        log.warning(
            f"{redact(source)} is peft's, and records no alpha, so alpha = rank is assumed. If that is wrong, name it "
            f"{PEFT_FILE} and put its {_PEFT_SETTINGS} beside it."
        )
    with explained(InputError, f"Cannot read the LoRA settings of {redact(source)}", "Save the adapters again."):
        settings = {key.removeprefix("transformer."): value for key, value in json.loads(text or "{}").items()}
        patterns = {rf"(.*\.)?({pattern})": alpha for pattern, alpha in (settings.get("alpha_pattern") or {}).items()}
        patterns |= {".*": settings["lora_alpha"]} if "lora_alpha" in settings else {}
        alphas = {re.compile(pattern): float(alpha) for pattern, alpha in patterns.items()}
        return {"alphas": alphas, "power": 0.5 if settings.get("use_rslora") else 1}


def _layer_called(stem: str, spellings: Mapping[str, str]) -> str | None:
    """kohya's names have underscores for dots, so all names are compared that way."""
    name = stem.replace(".", "_")
    while name not in spellings and (prefix := _PREFIX.match(name)):
        name = name[prefix.end() :]
    return spellings.get(name)


def _take(file: LoRAFile, layer: str, parts: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    for tensor, difference in (("weight", "diff"), ("bias", "diff_b")):
        if tensor in parts:
            file.wholes[f"{layer}.{tensor}"] = parts[tensor]
        if difference in parts:
            file.changes.differences[f"{layer}.{tensor}"] = parts[difference].float()
    if parts.keys().isdisjoint(("down", "up", "alpha")):
        return
    down, up = (parts.get(role, torch.empty(0)) for role in ("down", "up"))
    require(
        down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1] and parts.get("alpha", torch.ones(())).numel() == 1,
        f"The adapter of {layer} in {file.name} lacks a tensor, or its tensors do not fit each other. Check the file.",
    )
    names = (layer, native_name(f"{layer}.weight").removesuffix(".weight"))
    stated = (alpha for pattern, alpha in settings["alphas"].items() if any(map(pattern.fullmatch, names)))
    alpha = parts["alpha"].item() if "alpha" in parts else next(stated, None)
    scale = 1.0 if alpha is None else alpha / len(down) ** settings["power"]
    file.changes.factors[f"{layer}.weight"] = down.float(), scale * up.float()


def _take_extra(file: LoRAFile, source: str, path: Path) -> None:
    name, is_expected = f"{path.name}.{EXTRA_FILE}", "extra" in file.notes
    extra = _beside(source, path, name, is_expected)
    require(extra or not is_expected, f"{file.name} needs {name}, which was exported with it. Copy it too.")
    for key, tensor in read_weights(extra)[0].items() if extra else ():
        (file.wholes if key.startswith("net.") else file.outside)[key.removeprefix("net.")] = tensor


def _check_shapes(file: LoRAFile, weights: Mapping[str, Tensor]) -> None:
    shapes: list[tuple[str, Any]] = [(name, (len(up), A.shape[1])) for name, (A, up) in file.changes.factors.items()]
    shapes += [(name, tuple(each.shape)) for name, each in (*file.changes.differences.items(), *file.wholes.items())]
    for name, shape in shapes:
        own = tuple(weights[name].shape) if name in weights else "missing"
        require(own == shape, f"{name} is {shape} in {file.name}, and {own} here. Use the model that it was made for.")


def write_lora(changes: WeightChanges, format: str, file: str, dtype: torch.dtype, **notes: str) -> None:
    """The scale is in B, so every reader gets it right whether or not it reads an alpha. `lora` takes only factors."""

    def stem(name: str) -> str:
        layer = (name if format == "lora" else native_name(name)).rpartition(".")[0]
        if format == "kohya":
            return f"lora_unet_{layer.replace('.', '_')}"
        return f"{'transformer' if format == 'lora' else 'diffusion_model'}.{layer}"

    tensors: dict[str, Tensor] = {}
    endings = ("lora_down", "lora_up") if format == "kohya" else ("lora_A", "lora_B")
    for name, pair in changes.factors.items():
        tensors |= {f"{stem(name)}.{ending}.weight": each.to(dtype) for ending, each in zip(endings, pair, strict=True)}
        if format == "kohya":  # the readers of the other two refuse this key
            tensors[f"{stem(name)}.alpha"] = torch.tensor(float(len(pair[0])))
    for name, difference in changes.differences.items():
        tensors[f"{stem(name)}.{'diff_b' if name.endswith('.bias') else 'diff'}"] = difference.to(dtype)
    write_safetensors(tensors, file, **notes)
