"""The Cosmos transformer, its adapters, and the frozen encoders around it."""

from lightning_cosmos.networks.dit import CosmosDiT
from lightning_cosmos.networks.lora import LoRA
from lightning_cosmos.networks.text_encoders import HashTextEncoder, T5TextEncoder, TextEncoder
from lightning_cosmos.networks.tokenizers import PixelTokenizer, Tokenizer, WanTokenizer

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
