"""A policy has few instructions, so each is encoded once, and its checkpoints keep the embeddings."""

import difflib
import itertools
from collections.abc import Mapping, Sequence

import torch
from cachetools import LRUCache
from torch import Tensor

from lightning_cosmos.contracts import pad_text
from lightning_cosmos.data.episodes.task_embeddings import trimmed
from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import TextEncoder

_KEPT_BYTES = 256 << 20  # on the device
_STORED_BYTES = 64 << 20  # in a checkpoint


class TaskTexts:
    def __init__(self, encoder: TextEncoder | None) -> None:
        self.encoder, self.length = encoder, (encoder or TextEncoder()).max_length
        self.known: dict[str, Tensor] = {}  # from files and checkpoints
        self.cached: Mapping[str, Tensor] = {}  # by `cosmos prepare`
        self._recent: LRUCache = LRUCache(_KEPT_BYTES, lambda text: text.nbytes + 1024)

    def learn(self, embeddings: Mapping[str, Tensor]) -> None:
        self.known.update(embeddings)
        self._recent.clear()

    def embed(self, tasks: Sequence[str], device: torch.device) -> Tensor:
        texts = {task: self.one(task, device) for task in dict.fromkeys(tasks)}
        length = self.encoder.padded_length(max(map(len, texts.values()))) if self.encoder else self.length
        padded = {task: pad_text(text, length).float() for task, text in texts.items()}
        return torch.stack([padded[task] for task in tasks])

    def one(self, task: str, device: torch.device) -> Tensor:
        """(tokens, width), without padding."""
        text = self._recent.get(task)
        if text is None or text.device != device:
            with torch.inference_mode(False):  # it may be made in validation, and used in training
                text = self._find(task, device).to(device)
            if text.nbytes < _KEPT_BYTES // 2:
                self._recent[task] = text
        return text

    def _find(self, task: str, device: torch.device) -> Tensor:
        for source in (self.known, self.cached):
            if task in source:
                return source[task]
        if self.encoder is not None:
            return trimmed(self.encoder.encode_one(task, device))
        nearest = "".join(f" The nearest is {match!r}." for match in difflib.get_close_matches(task, self.known, 1, 0))
        remedy = "Use a known task, or give the model a `text_encoder` or `task_embeddings`."
        raise InputError(f"There is no text encoder, and no embedding of the task {task!r}.{nearest} {remedy}")

    def stored(self, tasks: Sequence[str]) -> dict[str, Tensor]:
        """Those that need no encoding, `tasks` first, up to a limit."""
        stored, size = {}, 0
        for task in dict.fromkeys(itertools.chain(tasks, self.known)):
            if task not in self.known and task not in self._recent and task in self.cached:
                self.known[task] = self.cached[task]
            if (text := self.known.get(task, self._recent.get(task))) is not None:
                if (size := size + text.nbytes) > _STORED_BYTES:
                    break
                stored[task] = text.cpu().clone()
        return stored
