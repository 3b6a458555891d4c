"""The Cosmos transformer, its adapters, and the frozen encoders around it."""

from lightning_cosmos import _answer_for
from lightning_cosmos.networks.encoders.text import HashTextEncoder, T5TextEncoder, TextEncoder
from lightning_cosmos.networks.encoders.tokenizers import PixelTokenizer, Tokenizer, WanTokenizer
from lightning_cosmos.networks.lora import LoRA
from lightning_cosmos.networks.predict.dit import CosmosDiT

__all__ = [
    "CosmosDiT",
    "HashTextEncoder",
    "LoRA",
    "PixelTokenizer",
    "T5TextEncoder",
    "TextEncoder",
    "Tokenizer",
    "WanTokenizer",
]
_answer_for(__name__, "dit", "text_encoders", "tokenizers")
