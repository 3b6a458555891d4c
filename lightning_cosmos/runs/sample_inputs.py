"""The files that a sample starts from: a picture or a clip, embeddings and extra inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.frames import stretched
from lightning_cosmos.data.folders.bucket_sizes import apart
from lightning_cosmos.data.folders.buckets import Bucket
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.text_rows import with_rows
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.modules import DiffusionModule


def trained_size_like(source: str, names: Sequence[str], usual: Sequence[int] | None) -> dict[str, int]:
    """The size of the bucket of clips that crops the file least, so that an upright picture stays upright."""
    buckets = Bucket.among(names)
    if not (usual and (sizes := [each for each in buckets if each.frames > 1]) and storage.exists(source)):
        return {}
    with _naming(source):
        file = probe(source)

    def distance(size: Bucket) -> tuple[float, float]:
        return apart(size.width * file.height, size.height * file.width), apart(
            size.width * size.height, prod(usual[1:])
        )

    nearest = min(sizes, key=distance)
    return {"height": nearest.height, "width": nearest.width}


def frame_rate(source: str) -> float | None:
    """A picture has none."""
    require(storage.exists(source), f"There is no file {source}.")
    with _naming(source):
        file = probe(source)
    return file.fps if file.frames > 1 else None


def last_frames(source: str, only_one: bool, count: int | None, size: tuple[int, ...], temporal: int) -> Tensor:
    require(storage.exists(source), f"There is no file {source}.")
    with _naming(source):
        available = 1 if only_one else probe(source).frames
        most = min(available, size[0] - 1)
        count = (1 + temporal if most > temporal else 1) if count is None else count
        require(count in range(1, count + 1, temporal), f"--given_frames is {count}; use 1, {1 + temporal}, and so on.")
        require(count <= available, f"It has {available} frame(s), and --given_frames is {count}. Lower that.")
        require(count < size[0], f"{count} given frames leave none to generate. Raise --num_frames above {count}.")
        frames = read_frames(source, range(available - count, available), (size[1], size[2]))
    return torch.from_numpy(frames.copy()).permute(3, 0, 1, 2)[None]


def stretched_last_frame(source: str, height: int, width: int) -> Tensor:
    """(3, H, W), resized as a robot's pictures are."""
    require(storage.exists(source), f"There is no file {source}.")
    with _naming(source):
        (picture,) = read_frames(source, [probe(source).frames - 1])
    return torch.from_numpy(stretched(picture, height, width).copy()).permute(2, 0, 1)


def text_embedding(module: DiffusionModule, caption: str | None, embedding_file: str | None, length: int) -> Any:
    if embedding_file is None:
        require(caption is None or module.text_encoder, "This run has no text encoder. Give the text in --embedding.")
        return None if caption is None else module.embed(caption)
    with _naming(embedding_file):
        return with_rows(torch.tensor(read_embedding(embedding_file)), length)[None]


def read_extra_inputs(file: str) -> dict[str, Tensor]:
    with _naming(file):
        return safetensors.torch.load(storage.read_bytes(file))


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except (InputError, safetensors.SafetensorError) as error:
        raise InputError(f"{file}: {error}") from error
