"""A released model's sizes from its name, for those who need no weights and should download none."""

from lightning_cosmos.networks import sources
from lightning_cosmos.networks.predict.dit import CosmosDiT
from lightning_cosmos.networks.predict.releases import RELEASES

_BY_WIDTH = {1280: (20, 64, 20), 2048: (16, 128, 28), 5120: (40, 128, 36)}  # heads, their width, and blocks
_REASON1_WIDTH = 28 * 3584


def outline_of(source: str, scratch: str) -> str:
    """For the hub id of a released model, a diffusers folder that has its sizes and no tensors. Else `source`."""
    repository = "/".join(source.partition("@")[0].split("/")[:2]).lower() if sources.is_hub_id(source) else None
    for release in RELEASES:
        own = release.pipeline if release.family == "Anima" else f"nvidia/Cosmos-{release.name.partition('/')[0]}"
        if repository == own.lower():
            heads, head_dim, blocks = _BY_WIDTH[release.width]
            CosmosDiT(
                in_channels=16 if release.network_family == "Text2Image" else 17,
                num_attention_heads=heads,
                attention_head_dim=head_dim,
                num_layers=blocks,
                rope_scale=release.rope_scale,
                crossattn_proj_in_channels=_REASON1_WIDTH if release.family == "Predict2.5" else None,
                meta_init=True,
            ).write_weights({}, "diffusers", folder := f"{scratch}/{release.name}")
            return folder
    return source
