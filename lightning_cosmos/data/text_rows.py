"""How many rows a precomputed text embedding must have. `cosmos check` imports this without torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lightning_cosmos.errors import InputError, require

if TYPE_CHECKING:
    from torch import Tensor

# Predict2.5's text encoder pads the caption before it encodes, so every row counts and zeros can stand for none.
REASON1_ROWS, REASON1_WIDTH = 512, 100352
_ENCODE_AGAIN = f"encode the caption again, padded to {REASON1_ROWS} tokens, and keep every row"


def shape_fault(shape: tuple[int, ...]) -> str | None:
    if len(shape) > 1 and shape[-1] == REASON1_WIDTH and shape[-2] != REASON1_ROWS:
        return f"the Reason1 embedding has {shape[-2]} rows, and Predict2.5 needs {REASON1_ROWS}; {_ENCODE_AGAIN}"
    return None


def row_fault(text_LE: Any) -> str | None:
    """Of one array or tensor. One that is all zeros stands for no text."""
    padded = text_LE.shape[-1] == REASON1_WIDTH and bool(text_LE[0].any()) != bool(text_LE[-1].any())
    problem = f"the Reason1 embedding is padded with rows of zeros; {_ENCODE_AGAIN}"
    return shape_fault(text_LE.shape) or (problem if padded else None)


def check_rows(text: Tensor) -> Tensor:
    """Of a batch. It looks at the shape only, so it never waits for a GPU."""
    if fault := shape_fault(text.shape):
        raise InputError(f"Cannot use this text: {fault}.")
    return text


def with_rows(text_LE: Tensor, length: int) -> Tensor:
    """Cut or padded with zeros, unless that would spoil it."""
    from lightning_cosmos.contracts import pad_text

    if fault := row_fault(text_LE):
        raise InputError(fault)
    is_spoilt = text_LE.shape[-1] == REASON1_WIDTH and length != REASON1_ROWS
    require(not is_spoilt, f"data.text_length is {length}, and Reason1 embeddings need {REASON1_ROWS}. Leave it out.")
    return pad_text(text_LE, length)
