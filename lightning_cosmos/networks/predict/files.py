"""Released files in and out. Tensors are mapped from disk, so the ranks of a machine share one copy."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import VERSION_KEY
from lightning_cosmos.errors import InputError, explained, log, require
from lightning_cosmos.networks import sources, state_dicts, weight_files
from lightning_cosmos.networks.lora import holds_only_adapters
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.predict import actions, layouts, releases
from lightning_cosmos.networks.weight_files import DIFFUSERS_STEM, EXPORT_VERSION, EXPORT_VERSION_KEY

MAX_SHARD_BYTES = 10 * 10**9
_RELEASE_KEY = "_cosmos_release"  # in an export's config.json or notes
_PREDICTION_KEY = "_cosmos_prediction"  # likewise, unless it is the velocity
_HOLDERS = ("model", "state_dict", "module")  # where other trainers nest a state dict


def open_pretrained(
    source: str, ema: bool | None = None, given: Mapping[str, Any] | None = None, sizes_only: bool = False
) -> Pretrained:
    """The architecture is what the source records or shows. `given`, the user's, must not contradict a folder's."""
    given = given or {}
    path = sources.component(sources.locate(source, "transformer"), "transformer")
    with explained(InputError, f"Cannot read the weights in {source}", "Download them again."):
        if not path.is_dir() and not (path.name.startswith(DIFFUSERS_STEM) and path.with_name("config.json").exists()):
            return _read_single_file(path, source, ema, given)
        found = _read_diffusers(path, source, sizes_only)
    for name, stated in found.architecture.items():
        chosen = given.get(name, stated)
        require(
            name in ("in_channels", *actions.SETTINGS) or layouts.same_setting(chosen, stated),
            f"{name} is {chosen} here and {stated} in {source}. Leave it, or `net`, out to use the source's.",
        )
    return found


def _read_diffusers(path: Path, source: str, sizes_only: bool) -> Pretrained:
    """`path` is the folder, or the weight file to take from it."""
    folder = path if path.is_dir() else path.parent
    has_adapters = any((folder / name).exists() for name in (weight_files.LORA_FILE, "adapter_config.json"))
    require((folder / "config.json").exists() or not has_adapters, _only_adapters(source))
    require(
        (folder / "config.json").exists(),
        f"{source} has no config.json or transformer/config.json. Give a diffusers folder or a .pt file; for a "
        "training run, use --model.init_from or `cosmos export`.",
    )
    config = json.loads((folder / "config.json").read_bytes())
    weight_files.check_version(config.get(EXPORT_VERSION_KEY), source)
    found = Pretrained(layouts.from_diffusers_config(config, source), {}, prediction=_recorded_prediction(config))
    files = weight_files.shard_files(weight_files.main_file(path)[0] if path.is_dir() else path)
    if sizes_only:  # comparing the checksums would read every byte
        return found
    weights = {name: tensor for file in files for name, tensor in weight_files.read_weights(file)[0].items()}
    return found._replace(weights=state_dicts.unwrapped(weights, source))


def _recorded_prediction(notes: Mapping[str, Any]) -> str:
    return notes.get(_PREDICTION_KEY, "velocity")


def export_notes(release: str | None, prediction: str) -> dict[str, str]:
    notes = {_RELEASE_KEY: release} if release else {}
    return notes | ({} if prediction == "velocity" else {_PREDICTION_KEY: prediction})


def _only_adapters(source: str) -> str:
    return f"{source} holds only LoRA adapters. Give their base in --model.pretrained, and this in --model.init_from."


def _read_state(file: Path, source: str, ema: bool | None) -> tuple[dict[str, Any], str, Mapping[str, Any]]:
    """The network's entries, the prefix that they had, and our notes."""
    state, notes = weight_files.read_weights(file)
    require(isinstance(state, dict), f"{source} holds no state dict. Give NVIDIA's .pt file or a diffusers folder.")
    require(VERSION_KEY not in state, f"{source} is a training checkpoint. Use --model.init_from or `cosmos export`.")
    state = next((state[key] for key in _HOLDERS if isinstance(state.get(key), dict)), state)
    state = state_dicts.unwrapped(state, source)
    require(not state or not holds_only_adapters(state), _only_adapters(source))
    layouts.refuse_other_models(state, source)
    prefix = state_dicts.network_prefix(state, layouts.LANDMARKS, ema, source)
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}, prefix, notes


def read_text_adapter(file: Path, source: str, ema: bool | None = None) -> dict[str, Tensor]:
    """Anima's, from a single file of its network. Other models' have none."""
    state, start = _read_state(file, source, ema)[0], layouts.TEXT_ADAPTER
    return {name.removeprefix(start): tensor for name, tensor in state.items() if name.startswith(start)}


def recorded_release(source: str) -> str | None:
    """The name of the released model that one of our exports comes from."""
    path = sources.component(sources.locate(source, "transformer"), "transformer")
    config = path / "config.json" if path.is_dir() else path.with_name("config.json")
    if path.is_dir() or path.name.startswith(DIFFUSERS_STEM):
        with explained(InputError, f"Cannot read {config}", "Download it again."):
            return json.loads(config.read_bytes()).get(_RELEASE_KEY) if config.exists() else None
    return weight_files.read_weights(path)[1].get(_RELEASE_KEY)


def text_adapter_entries(source: str) -> dict[str, Tensor]:
    """Those of Anima's single files, from one of them or from its pipeline."""
    root = sources.locate(source, "text_conditioner")
    if root.is_dir():
        files = weight_files.shard_files(weight_files.main_file(root / "text_conditioner")[0])
        weights = {name: tensor for file in files for name, tensor in weight_files.read_weights(file)[0].items()}
    else:
        weights = read_text_adapter(root, source)
    return {layouts.TEXT_ADAPTER + name: tensor for name, tensor in weights.items()}


def _read_single_file(file: Path, source: str, ema: bool | None, given: Mapping[str, Any]) -> Pretrained:
    state, prefix, notes = _read_state(file, source, ema)
    own = {name: value for name, value in state.items() if not name.startswith(layouts.TEXT_ADAPTER)}
    weights = layouts.from_native(own)
    native = not any(name.startswith("transformer_blocks.") for name in state)

    def name_in_file(name: str) -> str:
        return prefix + (layouts.native_name(name) if native else name)

    recorded = notes.get("architecture", {})
    try:
        found = layouts.architecture_from_shapes(weights, math.prod({**recorded, **given}.get("patch_size", (1, 2, 2))))
    except KeyError as error:
        problem = f"{name_in_file(error.args[0])} is missing, or has too few or too many dimensions"
        raise InputError(f"The weights in {source} do not fit: {problem}. Give a whole Predict2 model.") from error
    release = releases.ANIMA if len(own) < len(state) else releases.identify(found)
    if release and not recorded:
        return Pretrained({**found, "rope_scale": release.rope_scale}, weights, name_in_file, release=release.name)
    return Pretrained({**found, **recorded}, weights, name_in_file, prediction=_recorded_prediction(notes))


def write_diffusers(
    weights: Mapping[str, Tensor], architecture: Mapping[str, Any], folder: str, notes: Mapping[str, str] | None = None
) -> None:
    if "action_inputs" in architecture:
        log.warning("diffusers has no action layers, and will ignore these. NVIDIA's code reads --format nvidia.")
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in weights.items():
        if shards[-1] and sum(t.nbytes for t in shards[-1].values()) + tensor.nbytes > MAX_SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    numbers = [f"-{number:05d}-of-{len(shards):05d}" * (len(shards) > 1) for number in range(1, len(shards) + 1)]
    files = {f"{DIFFUSERS_STEM}{number}.safetensors": shard for number, shard in zip(numbers, shards, strict=True)}
    for file, shard in files.items():
        weight_files.write_safetensors(shard, storage.join(folder, file))
    if len(shards) > 1:
        places = {name: file for file, shard in files.items() for name in shard}
        index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())}, "weight_map": places}
        storage.write_bytes(
            storage.join(folder, f"{DIFFUSERS_STEM}.safetensors.index.json"), json.dumps(index).encode()
        )
    config = {**layouts.to_diffusers_config(architecture), EXPORT_VERSION_KEY: EXPORT_VERSION, **(notes or {})}
    storage.write_bytes(storage.join(folder, "config.json"), json.dumps(config, indent=2).encode())


def write_native(
    weights: Mapping[str, Tensor], architecture: Mapping[str, Any], file: str, notes: Mapping[str, str] | None = None
) -> None:
    state = {layouts.native_name(name): tensor for name, tensor in weights.items()}
    state |= layouts.native_rope_buffers(architecture)
    recorded = {"architecture": dict(architecture), **(notes or {})}
    weight_files.write_torch({f"net.{name}": t for name, t in state.items()}, file, **recorded)
