"""Writing weights in the layouts that diffusers and NVIDIA's code read."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.networks.predict import layouts
from lightning_cosmos.networks.predict.pretrained import DIFFUSERS_WEIGHTS
from lightning_cosmos.networks.weight_files import EXPORT_VERSION, EXPORT_VERSION_KEY, write_safetensors

MAX_SHARD_BYTES = 10 * 10**9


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
