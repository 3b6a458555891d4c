"""What a network's block can tell of its needs without running, for `cosmos fit --dry-run`."""

from typing import Literal, NamedTuple, Protocol, runtime_checkable

Arithmetic = Literal["float32", "16-bit", "float8"]


class BlockCost(NamedTuple):
    """Of one sample in one block. Sizes count values in the activations' precision."""

    input: float
    kept: float  # for the backward pass, without recomputation
    exchanged: float  # queries, keys, values and output of self-attention
    matrix_flops: float  # of the forward pass
    attention_flops: float
    spared_by_lora: float = 0  # of `kept`, in a compiled block


@runtime_checkable
class TellsCost(Protocol):
    def cost(self, tokens: int, text_tokens: int, arithmetic: Arithmetic) -> BlockCost: ...
