"""Denoising networks, their adapters, and the frozen encoders around them."""

from lightning_cosmos import _answer_for
from lightning_cosmos.networks.cosmos3.dit import Cosmos3DiT
from lightning_cosmos.networks.encoders.anima import AnimaTextEncoder
from lightning_cosmos.networks.encoders.cosmos3 import Cosmos3TextEncoder
from lightning_cosmos.networks.encoders.reason1 import Reason1TextEncoder
from lightning_cosmos.networks.encoders.text import HashTextEncoder, T5TextEncoder, TextEncoder
from lightning_cosmos.networks.encoders.tokenizers import PixelTokenizer, Tokenizer, Wan22Tokenizer, WanTokenizer
from lightning_cosmos.networks.lora import LoRA
from lightning_cosmos.networks.network import Network
from lightning_cosmos.networks.policy.dit import PolicyDiT
from lightning_cosmos.networks.predict.dit import CosmosDiT
from lightning_cosmos.networks.projection import Projection

__all__ = ["CosmosDiT", "LoRA", "Network", "PolicyDiT", "Projection"]
__all__ += ["HashTextEncoder", "PixelTokenizer", "T5TextEncoder", "TextEncoder", "Tokenizer", "WanTokenizer"]
__all__ += ["AnimaTextEncoder", "Cosmos3DiT", "Cosmos3TextEncoder", "Reason1TextEncoder", "Wan22Tokenizer"]
_answer_for(__name__, "dit", "text_encoders", "tokenizers")
