"""Captions to embeddings, padded with zeros: a network takes no attention mask, and finds lengths by those."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos.contracts import derive_seed, pad_text
from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.encoders.base import Encoder, PretrainedEncoder

ClipFormat = tuple[int, int, int, float]  # frames, height and width in pixels, and frames a second

_BY_MODEL_TYPE = {"t5": "T5TextEncoder", "qwen2_5_vl": "Reason1TextEncoder", "qwen3": "AnimaTextEncoder"}


@dataclass(kw_only=True)
class TextEncoder(Encoder):
    """Base for text encoders: a dataclass that defines `encode_one`. Texts are padded to `max_length` tokens."""

    max_length: int = 512
    cached = None  # a data module with a cache sets this to a function from captions to the embeddings that it has

    def worded(self, caption: str, clip: ClipFormat, negative: bool = False) -> str:
        """What is encoded for this caption of such a clip, or for this negative prompt. By default itself."""
        return caption

    @property
    def follows_clips(self) -> bool:
        """Whether `worded` has been overridden, so that it is worth finding out what a batch's clips are like."""
        return type(self).worded is not TextEncoder.worded

    def padded_length(self, tokens: int) -> int:
        """The rows of a batch whose longest text has so many tokens."""
        return self.max_length

    def standing_captions(self) -> list[str]:
        """Those that `no_text` needs. A latent cache holds their embeddings too."""
        return []

    def from_cache(self, caption: str) -> Tensor | None:
        """What `encode_one` would give, if the run's cache has it."""
        lookup: Callable[[list[str]], Mapping[str, Tensor]] | None = self.cached
        return None if lookup is None else lookup([caption]).get(caption)

    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        """(tokens, width), with at most `max_length` tokens, on any device."""
        raise NotImplementedError

    def encode(self, captions: Sequence[str], device: torch.device) -> Tensor:
        """(B, max_length, width)."""
        padded = torch.stack([pad_text(self.encode_one(caption, device), self.max_length) for caption in captions])
        if padded.is_cpu and device.type == "cuda":
            padded = padded.pin_memory()
        return padded.to(device, non_blocking=device.type == "cuda")

    def no_text(self, text_BLE: Tensor) -> Tensor:
        """What stands for no text in dropout and guidance, in a shape that broadcasts to `text_BLE`: zeros."""
        return text_BLE.new_zeros(())


@dataclass(kw_only=True)
class HashTextEncoder(TextEncoder):
    """Gives every word a fixed random vector. It needs no download, and is enough for short, regular captions.

    Args:
        dim: Width of the embeddings.
        max_length: Words kept.
    """

    dim: int = 64
    max_length: int = 16

    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        return _hashed_words(caption, self.dim, self.max_length)


@functools.lru_cache(maxsize=1024)
def _hashed_words(caption: str, dim: int, max_length: int) -> Tensor:
    def vector(*key: str | int) -> np.ndarray:
        return np.random.RandomState(derive_seed(*key) % (1 << 32)).standard_normal(dim)  # frozen across versions

    words = re.findall(r"\w+", caption.casefold())[:max_length]
    rows = [vector("word", word) + 0.25 * vector("place", place) for place, word in enumerate(words)]
    with torch.inference_mode(False):  # cached, and later used in training
        return torch.from_numpy(np.array(rows, dtype=np.float32).reshape(-1, dim))


@dataclass(kw_only=True)
class T5TextEncoder(PretrainedEncoder, TextEncoder):
    """A T5 encoder, through transformers. Predict2 uses T5-11B's.

    Args:
        source: A folder or hub id, of a T5 model or of a diffusers pipeline. By default the module's `pretrained`.
        dtype: The precision that it runs in.
        max_length: Tokens kept, and padded to.
    """

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        transformers = optional_import("transformers")
        root = sources.locate(source, "text_encoder", "tokenizer")
        folder, config = self._config(root, "text_encoder")
        require_kind(config, "T5TextEncoder", source)
        self._tokenizer = load_tokenizer(sources.component(root, "tokenizer"), source)
        return transformers.T5EncoderModel.from_pretrained(
            folder, dtype=getattr(torch, self.dtype), **self._loading_options(folder)
        )

    @torch.no_grad()
    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        model = self.model(device)
        ids = self._tokenizer(caption, truncation=True, max_length=self.max_length, return_tensors="pt").input_ids
        with torch.autocast(device.type, enabled=False):
            return model(ids.to(device, non_blocking=True)).last_hidden_state[0]


def require_kind(config: Mapping[str, Any], encoder: str, source: str) -> None:
    """`config` is that of a transformers model."""
    kind = str(config.get("model_type"))
    reader = _BY_MODEL_TYPE.get(kind.removesuffix("_text"))
    remedy = f"Set --model.text_encoder to {reader}." if reader else "Give precomputed embeddings instead."
    require(reader == encoder, f"{source} has a {kind} text encoder, which {encoder} does not read. {remedy}")


def load_tokenizer(folder: Path, source: str) -> Any:
    require(  # transformers would make up an empty one
        any((folder / name).exists() for name in ("tokenizer.json", "spiece.model", "vocab.json")),
        f"{source} has no tokenizer.json or other vocabulary. Give the whole pipeline, or a whole text model.",
    )
    tokenizers = optional_import("transformers").AutoTokenizer
    return tokenizers.from_pretrained(folder, local_files_only=True, padding_side="right", truncation_side="right")
