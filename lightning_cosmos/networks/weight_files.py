"""The exported files that are the same for any network."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.networks.lora import LoRA, is_adapter

EXPORT_VERSION = 1
EXPORT_VERSION_KEY = "_cosmos_format_version"
LORA_FILE = "pytorch_lora_weights.safetensors"


def write_safetensors(weights: Mapping[str, Tensor], location: str, **metadata: str) -> None:
    # Not in /tmp, which is often too small for a shard.
    scratch = Path(storage.parent(location)) if storage.is_local(location) else storage.cache_dir("exports")
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        file = Path(folder, "weights")
        notes = {"format": "pt", EXPORT_VERSION_KEY: str(EXPORT_VERSION), **metadata}
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, file, notes)
        storage.copy(file, location)


def write_lora(weights: Mapping[str, Tensor], lora: LoRA, file: str, base: str) -> None:
    # The scale is folded into B, so that every reader gets it right whether or not it reads an alpha.
    adapters = {
        f"transformer.{name}": tensor * lora.scale if ".lora_B." in name else tensor
        for name, tensor in weights.items()
        if is_adapter(name)
    }
    write_safetensors(adapters, file, base_model=base)
