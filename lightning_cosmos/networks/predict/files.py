"""Released files in and out. Tensors are mapped from disk, so the ranks of a machine share one copy."""

import io
import json
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, explained, log, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.predict import layouts
from lightning_cosmos.networks.weight_files import EXPORT_VERSION, EXPORT_VERSION_KEY, write_safetensors

DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"

# By width and input channels, the Video2World releases.
_RELEASED_ROPE_SCALES = {(2048, 17): (1.0, 3.0, 3.0), (5120, 17): (20 / 24, 2.0, 2.0)}
MAX_SHARD_BYTES = 10 * 10**9


def open_pretrained(source: str, ema: bool | None = None, given: Mapping[str, Any] | None = None) -> Pretrained:
    """`given` holds the settings that the user has chosen; they must not contradict the source's."""
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in (given or {}).items()}
    path = sources.component(sources.locate(source, "transformer"), "transformer")
    with explained(InputError, f"Cannot read the weights in {source}", "Download them again."):
        if not path.is_dir():
            return _read_single_file(path, source, ema, given)
        architecture, weights = _read_diffusers(path, source)
    for name, value in architecture.items():
        stated = tuple(value) if isinstance(value, list) else value
        chosen = given.get(name, stated)
        same = (
            chosen == stated
            or name == "in_channels"
            or (name == "rope_scale" and all(map(math.isclose, chosen, stated)))
        )
        require(same, f"{name} is {chosen} here and {stated} in {source}. Leave `net` out to use the source's.")
    return Pretrained({**architecture, **given}, weights)


def _check_version(version: Any, source: str) -> None:
    require(
        int(version or 0) <= EXPORT_VERSION,
        f"{source} has export format version {version}, newer than this release reads. Upgrade lightning_cosmos.",
    )


def _read_safetensors(file: Path) -> dict[str, Tensor]:
    with safe_open(file, "pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is no dict)


def _read_diffusers(folder: Path, source: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    require(
        (folder / "config.json").exists(),
        f"{source} has no config.json or transformer/config.json. Give a diffusers folder or a .pt file; for a "
        "training run, use --model.init_from or `cosmos export`.",
    )
    config = json.loads((folder / "config.json").read_bytes())
    _check_version(config.get(EXPORT_VERSION_KEY), source)
    architecture = layouts.from_diffusers_config(config, source)
    index = folder / f"{DIFFUSERS_WEIGHTS}.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {DIFFUSERS_WEIGHTS}
    return architecture, {name: t for file in sorted(files) for name, t in _read_safetensors(folder / file).items()}


def _read_single_file(file: Path, source: str, ema: bool | None, given: Mapping[str, Any]) -> Pretrained:
    state: Any = _read_safetensors(file) if file.suffix == ".safetensors" else _read_torch(file, source)
    require(isinstance(state, dict), f"{source} holds no state dict. Give NVIDIA's .pt file or a diffusers folder.")
    require("state_dict" not in state, f"{source} is a training checkpoint. Use --model.init_from or `cosmos export`.")
    notes = getattr(state, "_metadata", {}).get("lightning_cosmos", {})  # where our exports keep theirs
    _check_version(notes.get("format_version"), source)
    state = dict(state.get("model", state))
    present = [prefix for prefix in ("net_ema.", "net.") if any(name.startswith(prefix) for name in state)]
    prefix = next(iter(present), "") if ema is None else "net_ema." if ema else "net."
    require(ema is None or prefix in present, f"{source} has no `{prefix}` weights. Leave the choice of EMA unset.")
    weights = layouts.from_native({k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)})
    native = not any(name.startswith(f"{prefix}transformer_blocks.") for name in state)

    def name_in_file(name: str) -> str:
        return prefix + (layouts.native_name(name) if native else name)

    known = {**notes.get("architecture", {}), **given}
    try:
        found = layouts.architecture_from_shapes(weights, math.prod(known.get("patch_size", (1, 2, 2))))
    except KeyError as error:
        problem = f"{name_in_file(error.args[0])} is missing, or has too few or too many dimensions"
        raise InputError(f"The weights in {source} do not fit: {problem}. Give a whole Predict2 model.") from error
    if "rope_scale" not in known:
        size = (found["num_attention_heads"] * found["attention_head_dim"], found["in_channels"])
        found["rope_scale"] = _RELEASED_ROPE_SCALES.get(size, (1.0, 3.0, 3.0))
        if size not in _RELEASED_ROPE_SCALES:
            log.warning(f"{source} does not record rope_scale; assuming {found['rope_scale']}. If not, set it.")
    return Pretrained({**found, **known}, weights, name_in_file)


def _read_torch(file: Path, source: str) -> Any:
    try:
        with torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's `_extra_state`
            return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise InputError(f"{source} is damaged, or its loading could run code. Give plain tensors.") from error


def write_diffusers(weights: Mapping[str, Tensor], architecture: Mapping[str, Any], folder: str) -> None:
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in weights.items():
        if shards[-1] and sum(t.nbytes for t in shards[-1].values()) + tensor.nbytes > MAX_SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    stem = DIFFUSERS_WEIGHTS.removesuffix(".safetensors")
    numbered = [f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    files = dict(zip(numbered if len(shards) > 1 else [DIFFUSERS_WEIGHTS], shards, strict=True))
    for file, shard in files.items():
        write_safetensors(shard, storage.join(folder, file))
    index = storage.join(folder, f"{DIFFUSERS_WEIGHTS}.index.json")
    for name in storage.list_names(folder):  # an earlier export's, whose index would take precedence
        if name.startswith(stem) and name not in files:
            storage.remove(storage.join(folder, name))
    if len(shards) > 1:
        places = {name: file for file, shard in files.items() for name in shard}
        size = sum(tensor.nbytes for tensor in weights.values())
        storage.write_bytes(index, json.dumps({"metadata": {"total_size": size}, "weight_map": places}).encode())
    config = {**layouts.to_diffusers_config(architecture), EXPORT_VERSION_KEY: EXPORT_VERSION}
    storage.write_bytes(storage.join(folder, "config.json"), json.dumps(config, indent=2).encode())


def write_native(weights: Mapping[str, Tensor], architecture: Mapping[str, Any], file: str) -> None:
    state: Any = OrderedDict((f"net.{layouts.native_name(name)}", tensor) for name, tensor in weights.items())
    # As a state dict's metadata, because NVIDIA's loader expects every key to be a tensor.
    state._metadata = {"lightning_cosmos": {"format_version": EXPORT_VERSION, "architecture": dict(architecture)}}
    with storage.open_atomic(file) as stream:
        torch.save(state, stream)
