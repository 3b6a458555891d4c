"""The released models, and the settings of each that a bare state dict does not record."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Release(NamedTuple):
    name: str  # its Hugging Face id, after `nvidia/Cosmos-`
    family: str
    width: int
    rope_scale: tuple[float, float, float]


RELEASES = (
    Release("Predict2-0.6B-Text2Image", "Text2Image", 1280, (1.0, 4.0, 4.0)),
    Release("Predict2-2B-Text2Image", "Text2Image", 2048, (1.0, 4.0, 4.0)),
    Release("Predict2-14B-Text2Image", "Text2Image", 5120, (1.0, 4.0, 4.0)),
    Release("Predict2-2B-Video2World", "Video2World", 2048, (1.0, 3.0, 3.0)),
    Release("Predict2-14B-Video2World", "Video2World", 5120, (20 / 24, 2.0, 2.0)),
    Release("Predict2.5-2B", "Predict2.5", 2048, (1.0, 3.0, 3.0)),
    Release("Predict2.5-14B", "Predict2.5", 5120, (1.0, 3.0, 3.0)),
)
_FAMILY_BY_CHANNELS = {16: "Text2Image", 17: "Video2World"}  # the latents, and for video a mask of given frames


def identify(architecture: Mapping[str, Any]) -> Release | None:
    """Resolution, frame rate and training stage leave no trace in the shapes, so a row stands for all of them."""
    projects_text = architecture["crossattn_proj_in_channels"]
    family = "Predict2.5" if projects_text else _FAMILY_BY_CHANNELS.get(architecture["in_channels"])
    width = architecture["num_attention_heads"] * architecture["attention_head_dim"]
    return next((release for release in RELEASES if (release.family, release.width) == (family, width)), None)
