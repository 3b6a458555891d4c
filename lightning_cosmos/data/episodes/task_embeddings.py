"""NVIDIA's `t5_embeddings.pkl`: a pickled dict from instructions to tensors. Reading one runs no code from it."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import internals, storage
from lightning_cosmos.contracts import pad_text
from lightning_cosmos.errors import InputError, explained, require

_REMEDY = "Give a pickled dict from each instruction to a tensor of (1, tokens, width)."


def trimmed(text_LE: Tensor) -> Tensor:
    """Without the rows of zeros at its end."""
    used = text_LE.any(-1).nonzero()
    return text_LE[: int(used[-1]) + 1 if len(used) else 0].clone()


def _stored_values(data: bytes) -> Tensor:
    """torch's own function for this unpickles `data` without restriction."""
    values = torch.load(io.BytesIO(data), "cpu", weights_only=True)
    return torch.empty(0, dtype=values.dtype).set_(values)


def _view(values: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    require(torch.Size(size).numel() <= len(values), "a tensor is larger than its data")
    return values.as_strided(size, stride, offset)


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            internals.PICKLED_STORAGE: lambda data: _stored_values(data),
            internals.PICKLED_TENSOR: lambda *arguments: _view(*arguments),
            "collections.OrderedDict": OrderedDict,
        }
        if (wanted := f"{module}.{name}") not in stand_ins:
            raise pickle.UnpicklingError(f"it asks for {wanted[:100]}, and only tensors are loaded")
        return stand_ins[wanted]


def read_task_embeddings(file: storage.Location) -> dict[str, Tensor]:
    """Each (tokens, width), without padding."""
    with explained(InputError, f"Cannot read the embeddings in {storage.redact(str(file))}", _REMEDY):
        content = _TensorUnpickler(io.BytesIO(storage.read_bytes(file))).load()
        texts = {task: text[0] if text.ndim == 3 and len(text) == 1 else text for task, text in content.items()}
        for task, text in texts.items():
            if not (isinstance(task, str) and text.ndim == 2 and text.is_floating_point() and text.isfinite().all()):
                raise ValueError(f"that of {task!r} is {text.dtype} {tuple(text.shape)}, or is not finite")
        return {task: trimmed(text) for task, text in texts.items()}


def write_task_embeddings(texts: Mapping[str, Tensor], length: int, file: storage.Location) -> None:
    storage.write_bytes(file, pickle.dumps({task: pad_text(text, length)[None] for task, text in texts.items()}))
