"""A released model's sizes from its name, for those who need no weights and should download none."""

import re

from lightning_cosmos.networks import sources
from lightning_cosmos.networks.cosmos3.dit import Cosmos3DiT
from lightning_cosmos.networks.cosmos3.releases import COSMOS3_RELEASES
from lightning_cosmos.networks.encoders.cosmos3 import Cosmos3TextEncoder
from lightning_cosmos.networks.network import Network
from lightning_cosmos.networks.predict.dit import CosmosDiT
from lightning_cosmos.networks.predict.releases import RELEASES

_BY_WIDTH = {1280: (20, 64, 20), 2048: (16, 128, 28), 5120: (40, 128, 36)}  # heads, their width, and blocks
_REASON1_WIDTH = 28 * 3584
_ENCODERS = {
    "WanTokenizer": 0.127e9,
    "Wan22Tokenizer": 0.705e9,
    "T5TextEncoder": 4.86e9,
    "Reason1TextEncoder": 7.07e9,
    "AnimaTextEncoder": 0.73e9,
}


def outline_of(source: str, scratch: str) -> str:
    """For the hub id of a released model, a diffusers folder that has its sizes and no tensors. Else `source`."""
    repository = "/".join(source.partition("@")[0].split("/")[:2]).lower()
    if not sources.is_hub_id(source) or (net := _released_network(repository)) is None:
        return source
    name = re.sub(r"[^\w.-]", "-", source)  # which tells the training stage
    net.write_weights({}, "diffusers", folder := f"{scratch}/{name}")
    return folder


def _released_network(repository: str) -> Network | None:
    if repository in COSMOS3_RELEASES:
        return Cosmos3DiT(**COSMOS3_RELEASES[repository].architecture, meta_init=True)
    for release in RELEASES:
        own = release.pipeline if release.family == "Anima" else f"nvidia/Cosmos-{release.name.partition('/')[0]}"
        if repository == own.lower():
            heads, head_dim, blocks = _BY_WIDTH[release.width]
            return CosmosDiT(
                in_channels=16 if release.network_family == "Text2Image" else 17,
                num_attention_heads=heads,
                attention_head_dim=head_dim,
                num_layers=blocks,
                rope_scale=release.rope_scale,
                crossattn_proj_in_channels=_REASON1_WIDTH if release.family == "Predict2.5" else None,
                meta_init=True,
            )
    return None


def released_parameters(encoder: object, net: Network) -> float | None:
    """Of the encoder of this class that the released models use, if there is one."""
    if isinstance(encoder, Cosmos3TextEncoder) and isinstance(net, Cosmos3DiT):
        name = "nvidia/cosmos3-edge" if net.config["hidden_act"] == "relu2" else "nvidia/cosmos3-nano"
        return COSMOS3_RELEASES[name].text_parameters
    return _ENCODERS.get(type(encoder).__name__)
