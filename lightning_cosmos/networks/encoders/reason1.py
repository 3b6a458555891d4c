"""The text of Predict2.5."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.encoders.text import TextEncoder, load_tokenizer, require_kind
from lightning_cosmos.networks.network import Pretrained

_ROWS = 512
_SYSTEM = "You are a helpful assistant who will provide prompts to an image generator."
# What stands before the language model's names, in files of older and of newer transformers.
_LANGUAGE_MODEL = {r"^model\.language_model\.": "", r"^language_model\.": "", r"^model\.(?=embed|layers|norm)": ""}


@dataclass(kw_only=True)
class Reason1TextEncoder(PretrainedEncoder, TextEncoder):
    """The text encoder of Predict2.5: the outputs of all layers of Cosmos-Reason1-7B. Its vision tower is not loaded.

    Args:
        source: A folder or hub id, of a Qwen2.5-VL model or of a diffusers pipeline. By default the module's
            `pretrained`.
        dtype: The precision that it runs in.
        max_length: Must be 512, as the padding is encoded too and every row counts.
        project: While the network's `crossattn_proj` is frozen, as under LoRA, apply it here. A cached caption then
            takes 1 MiB instead of 98.
    """

    project: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_length == _ROWS, f"Reason1TextEncoder: max_length is {self.max_length}; it must be {_ROWS}.")
        self.use_projection(None)

    def use_projection(self, layer: dict[str, Tensor] | None) -> None:
        """From now on give the outputs of this `weight` and `bias`. The module calls it."""
        self.projection, self._placed = layer, dict[str, Tensor]()

    def fingerprint(self) -> str:
        if self.projection is None:
            return super().fingerprint()
        return json.dumps([*json.loads(super().fingerprint()), Pretrained({}, self.projection).fingerprint()])

    def unload(self) -> None:
        super().unload()
        self._placed = {}

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        transformers = optional_import("transformers")
        root = sources.locate(source, "text_encoder", "tokenizer")
        folder, config = self._config(root, "text_encoder")
        require_kind(config, "Reason1TextEncoder", source)
        self._tokenizer = load_tokenizer(sources.component(root, "tokenizer"), source)
        settings = transformers.AutoConfig.from_pretrained(folder, local_files_only=True).get_text_config()
        options = {"config": settings, "key_mapping": _LANGUAGE_MODEL, **self._loading_options(folder)}
        with _only_errors(transformers.logging):  # it would list every weight of the vision tower as unexpected
            return transformers.Qwen2_5_VLTextModel.from_pretrained(folder, dtype=getattr(torch, self.dtype), **options)

    @torch.no_grad()
    def encode_one(self, caption: str, device: torch.device) -> Tensor:
        model = self.model(device)
        turns = {"system": _SYSTEM, "user": caption}
        chat = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
        options = {"padding": "max_length", "truncation": True, "max_length": _ROWS, "add_special_tokens": False}
        ids = self._tokenizer(chat, return_tensors="pt", **options).input_ids
        with torch.autocast(device.type, enabled=False):
            # No attention mask: the network was trained on rows of padding that see each other.
            states = model(ids.to(device), output_hidden_states=True, use_cache=False).hidden_states[1:]
            text = torch.cat([(h - h.mean(-1, keepdim=True)) / (h.std(-1, keepdim=True) + 1e-8) for h in states], -1)
        return self.projected(text[0])

    def projected(self, text: Tensor) -> Tensor:
        """Through the projection, if there is one."""
        if self.projection is None:
            return text
        width = self.projection["weight"].shape[1]
        problem = f"The text embeddings are {text.shape[-1]} wide, and the network takes {width}."
        require(text.shape[-1] == width, f"{problem} Use the text encoder that it was made for.")
        with torch.autocast(text.device.type, enabled=False):
            weight, bias = (self._on(name, text.device) for name in ("weight", "bias"))
            return F.gelu(F.linear(text.to(weight.dtype), weight, bias))

    def no_text(self, text_BLE: Tensor) -> Tensor:
        """Zeros, before the projection."""
        if self.projection is None or text_BLE.shape[-1] != len(self.projection["bias"]):
            return super().no_text(text_BLE)
        return F.gelu(self._on("bias", text_BLE.device))

    def _on(self, name: str, device: torch.device) -> Tensor:
        assert self.projection is not None
        if name not in self._placed or self._placed[name].device != device:
            with torch.inference_mode(False):
                self._placed[name] = self.projection[name].to(device, getattr(torch, self.dtype))
        return self._placed[name]


@contextmanager
def _only_errors(logging: Any) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
