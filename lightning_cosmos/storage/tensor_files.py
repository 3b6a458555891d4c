"""safetensors files with a checksum. It is in their metadata, which other programs ignore."""

import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lightning_cosmos import storage

CHECKSUM_KEY = "_cosmos_crc32"


class ChecksumError(ValueError):
    """No `CosmosError`, so that `explained` adds the file and the remedy, as it does to safetensors' own errors."""


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Of names, types, shapes and values, so it survives edited metadata. Contiguous CPU tensors are not copied."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(json.dumps([name, str(tensor.dtype), *tensor.shape]).encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def verify(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """A file without a checksum passes: it is older, or another program's."""
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != checksum(tensors):
        raise ChecksumError("its tensors have changed since it was written")


def write_tensors(tensors: Mapping[str, Tensor], location: storage.Location, metadata: Mapping[str, str]) -> None:
    """Write a file of any size, atomically, locally or to a URL. A full disk raises OSError or SafetensorError."""
    # Not in /tmp, which is often too small for a shard.
    scratch = Path(storage.parent(location)) if storage.is_local(location) else storage.cache_dir("exports")
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        file = Path(folder, "weights")
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, file, {**metadata, CHECKSUM_KEY: checksum(contiguous)})
        storage.copy(file, location)


def read_tensors(file: Path, mapped: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A local file's verified tensors, and its metadata. Mapping saves a copy, but makes a disk error fatal."""
    with safetensors.safe_open(file, "pt", backend="mmap" if mapped else "pread") as opened:
        tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        metadata = opened.metadata() or {}
    verify(tensors, metadata)
    return tensors, metadata


def to_bytes(tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """A small file's content."""
    return safetensors.torch.save(tensors, {**metadata, CHECKSUM_KEY: checksum(tensors)})


def from_bytes(data: bytes) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A small file's verified tensors, and its metadata."""
    tensors = safetensors.torch.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])  # safetensors gives metadata only for files
    metadata = header.get("__metadata__") or {}
    verify(tensors, metadata)
    return tensors, metadata
