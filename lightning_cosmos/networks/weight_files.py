"""Reading and writing the weight files that are the same for any network."""

import io
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.checkpoints.format import DamagedCheckpoint, verify_file, write_file
from lightning_cosmos.errors import InputError, explained, listed, require
from lightning_cosmos.storage.tensor_files import read_tensors, write_tensors

EXPORT_VERSION = 1
EXPORT_VERSION_KEY = "_cosmos_format_version"
DIFFUSERS_STEM = "diffusion_pytorch_model"
LORA_FILE = "pytorch_lora_weights.safetensors"
EXTRA_FILE = "extra.safetensors"  # trained weights that a format has no place for

_NOTES = "lightning_cosmos"
_AGAIN = "Download them again, or repeat the export."
# A model's one file or its index, as diffusers and transformers name them, perhaps with a variant such as `fp16`.
_MAIN_FILE = re.compile(
    rf"(?:{DIFFUSERS_STEM}|(?:pytorch_)?model)"
    r"(?:(?:\.(\w+))?\.(?:safetensors|bin)|\.(?:safetensors|bin)\.index(?:\.(\w+))?\.json)"
)


def check_version(version: Any, source: object) -> None:
    require(
        int(version or 0) <= EXPORT_VERSION,
        f"{source} has export format version {version}, newer than this release reads. Upgrade lightning_cosmos.",
    )


def refuse_pointer(file: Path) -> None:
    with open(file, "rb") as stream:
        is_pointer = stream.read(64).startswith(b"version https://git-lfs")
    require(not is_pointer, f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")


def main_file(folder: Path) -> tuple[Path, str | None]:
    """A model folder's weight file or index, and its variant. The plain one goes first, as in diffusers."""
    variants = {file: m[1] or m[2] for file in folder.iterdir() if (m := _MAIN_FILE.fullmatch(file.name))}
    require(variants, f"{folder} has no weights, such as {DIFFUSERS_STEM}.safetensors or its index. {_AGAIN}")
    file = min(variants, key=lambda each: (bool(variants[each]), ".bin" in each.suffixes, each.suffix != ".json"))
    require(
        variants[file] is None or len(set(variants.values())) == 1,
        f"{folder} has several variants of its weights ({listed(sorted(each.name for each in variants))}). Keep one.",
    )
    return file, variants[file]


def shard_files(file: Path) -> list[Path]:
    """Those that an index lists, or the file itself. All are there, and none is a pointer."""
    with explained(InputError, f"Cannot read the weights in {file}", _AGAIN):
        names = json.loads(file.read_bytes())["weight_map"].values() if file.suffix == ".json" else [file.name]
        for shard in (shards := [file.parent / name for name in sorted(set(names))]):
            refuse_pointer(shard)
    return shards


def read_weights(file: Path) -> tuple[Any, Mapping[str, Any]]:
    """What a safetensors or torch file holds, mapped from disk and verified if it is ours, and our notes in it."""
    with explained(InputError, f"Cannot read the weights in {file}", _AGAIN):
        refuse_pointer(file)
        try:
            state, notes = read_tensors(file) if file.suffix == ".safetensors" else _read_torch(file)
        except DamagedCheckpoint as error:
            raise InputError(f"The weights in {file} are damaged: their checksum is wrong. {_AGAIN}") from error
        check_version(notes.get(EXPORT_VERSION_KEY) or notes.get("format_version"), file)
    return state, notes


def _read_torch(file: Path) -> tuple[Any, Mapping[str, Any]]:
    is_zip, sealed = zipfile.is_zipfile(file), False
    if is_zip:
        with zipfile.ZipFile(file) as archive:
            sealed = bool(archive.comment)
    if sealed and verify_file(str(file)) is None:
        raise DamagedCheckpoint
    try:
        with torch.serialization.safe_globals([io.BytesIO]):  # Transformer Engine's `_extra_state`
            state = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise InputError(f"{file} is damaged, or its loading could run code. Give plain tensors.") from error
    notes = getattr(state, "_metadata", {}).get(_NOTES, {})
    if notes and not sealed:  # an older export of ours has only the zip's own checksums, which torch does not compare
        verify_file(str(file))
    return state, notes


def write_torch(weights: Mapping[str, Tensor], location: str, **notes: Any) -> None:
    state: Any = OrderedDict(weights)
    # As a state dict's metadata, because NVIDIA's loader expects every key to be a tensor.
    state._metadata = {_NOTES: {"format_version": EXPORT_VERSION, **notes}}
    write_file(state, location)


def write_safetensors(weights: Mapping[str, Tensor], location: str, **notes: str) -> None:
    write_tensors(weights, location, {"format": "pt", EXPORT_VERSION_KEY: str(EXPORT_VERSION), **notes})
