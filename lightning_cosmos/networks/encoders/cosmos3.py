"""The text of Cosmos 3."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.contracts import pad_text
from lightning_cosmos.errors import log, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.cosmos3 import files
from lightning_cosmos.networks.cosmos3.text_tower import TextTower, weight_names
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.encoders.text import ClipFormat, TextEncoder, load_tokenizer

_START_OF_VIDEO = "<|vision_start|>"
_SYSTEM = "You are a helpful assistant who will generate {} from a give prompt."  # as the model knows it
_SYSTEM_LINES = {is_image: f"{_SYSTEM.format('images' if is_image else 'videos')}\n" for is_image in (True, False)}
_FEWEST_ROWS, _ROW_STEP = 128, 512
_LIKE_JSON = re.compile(r"""\s*(```\w*\s*)?(\[\s*)?\{\s*["'“]""")  # also in a fence or a list, or with other quotes


@dataclass(kw_only=True)
class Cosmos3TextEncoder(PretrainedEncoder, TextEncoder):
    """The text tower of Cosmos 3. A caption's embedding is its keys and values in every layer.

    Args:
        source: A diffusers folder or hub id of Cosmos 3. By default the module's `pretrained`.
        dtype: The precision that it runs in, and that a cache stores.
        max_length: The most tokens. A batch is padded only to about its longest caption.
        templates: End prose with sentences on the clip's length, frame rate and size. JSON gets none.
        system_prompt: Begin with diffusers' system prompt. NVIDIA trains without it.
    """

    max_length: int = 2050
    templates: bool = True
    system_prompt: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length > 2, f"Cosmos3TextEncoder: max_length is {self.max_length}; use 3 or more.")
        self._empty: Tensor | None = None
        self._warned_of: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_empty": None, "cached": None}

    def worded(self, caption: str, clip: ClipFormat, negative: bool = False) -> str:
        (frames, height, width, fps), be = clip, "is not" if negative else "is"
        if (structured := _as_json(caption)) is not None:
            caption = structured
        elif self.templates:
            prose = caption.rstrip(".")  # space around it stays, as in diffusers
            sentences = [f"{prose}."] if prose else []
            if frames > 1:
                sentences.append(f"The video {be} {frames / fps:.1f} seconds long and {be} of {fps:.0f} FPS.")
            sentences.append(f"This {'video' if frames > 1 else 'image'} {be} of {height}x{width} resolution.")
            caption = " ".join(sentences)
        return _SYSTEM_LINES[frames == 1] + caption if self.system_prompt else caption

    def padded_length(self, tokens: int) -> int:
        """One of a few, as the network is compiled for each."""
        if tokens > _ROW_STEP:
            return -(-tokens // _ROW_STEP) * _ROW_STEP
        return max(_FEWEST_ROWS, 1 << (tokens - 1).bit_length())

    def standing_captions(self) -> list[str]:
        return [""]

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        config, weights = files.architecture(files.read_config(source)), files.text_tower_weights(source)
        if missing := [name for name in weight_names(config) if name not in weights]:
            return None, {"missing_keys": missing}
        require(not any(".lora_" in name for name in weights), f"{source} has adapters in its text tower. Merge them.")
        self._tokenizer = load_tokenizer(
            sources.component(sources.locate(source, "text_tokenizer"), "text_tokenizer"), source
        )
        self._ending = [self._tokenizer.eos_token_id, self._tokenizer.convert_tokens_to_ids(_START_OF_VIDEO)]
        require(
            self._tokenizer.chat_template and None not in self._ending,
            f"The text_tokenizer of {source} lacks its chat template, its end token or {_START_OF_VIDEO}. Download it "
            "again.",
        )
        dtype = getattr(torch, self.dtype)
        return TextTower(config, {name: weights[name].to(dtype) for name in weight_names(config)}), {"missing_keys": []}

    def _ids(self, caption: str) -> list[int]:
        system = next((line for line in _SYSTEM_LINES.values() if self.system_prompt and caption.startswith(line)), "")
        turns = [{"role": "system", "content": system.strip()}] if system else []
        turns.append({"role": "user", "content": (caption := caption.removeprefix(system))})
        if _LIKE_JSON.match(caption) and _as_json(caption) is None:
            problem = "a caption is not one valid JSON object, so it is read as prose; correct it and its like"
            self._warn_once(problem, caption)
        options = {"add_generation_prompt": True, "add_vision_id": False, "return_dict": True}
        ids, room = self._tokenizer.apply_chat_template(turns, **options)["input_ids"], self.max_length - 2
        if len(ids) > room:
            self._warn_once(f"a caption is cut to {room} tokens, and others may be", caption)
        return [*ids[:room], *self._ending]

    def _warn_once(self, problem: str, caption: str) -> None:
        if problem not in self._warned_of:
            self._warned_of.add(problem)
            log.warning(f"{problem}: {caption[:60]!r}...")

    @torch.no_grad()
    def _run(self, captions: Sequence[str], device: torch.device) -> tuple[Tensor, list[int]]:
        tower = self.model(device)
        ids = [self._ids(caption) for caption in captions]
        is_known = max(map(max, ids)) < len(tower.embedding)
        require(is_known, f"The text_tokenizer of {self.source} has more tokens than its model. Use the model's own.")
        rows = self.padded_length(max(map(len, ids)))
        padded = torch.tensor([each + [-1] * (rows - len(each)) for each in ids]).to(device, non_blocking=True)
        with torch.autocast(device.type, enabled=False):
            return tower(padded.clamp(min=0)).masked_fill_(padded[..., None] < 0, 0), [len(each) for each in ids]

    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        text, (length,) = self._run([caption], device)
        return text[0, :length]

    def encode(self, captions: Sequence[str], device: torch.device) -> Tensor:
        """(B, tokens, width), padded with zeros."""
        return self._run(captions, device)[0]

    def no_text(self, text_BLE: Tensor) -> Tensor:
        """The empty caption, without the sentences on size and length. It comes from the cache, if there is one."""
        if self._empty is None:
            with torch.inference_mode(False):
                self._empty = self.from_cache("")
                self._empty = self.encode_one("", text_BLE.device).clone() if self._empty is None else self._empty
        if self._empty.device != text_BLE.device:
            with torch.inference_mode(False):
                self._empty = self._empty.to(text_BLE.device)
        require(
            self._empty.shape[1] == text_BLE.shape[2] and len(self._empty) <= text_BLE.shape[1],
            f"Text embeddings of {tuple(text_BLE.shape[1:])} are not those of {self.source}, whose empty caption is "
            f"{tuple(self._empty.shape)}. Move precomputed ones away, so that the captions are encoded.",
        )
        return pad_text(self._empty, text_BLE.shape[1])


def _as_json(caption: str) -> str | None:
    """A JSON object on one line, however it was laid out."""
    if caption.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            # Half of an escaped emoji would crash the tokenizer.
            return json.dumps(json.loads(caption, strict=False), ensure_ascii=False).encode(errors="replace").decode()
    return None
