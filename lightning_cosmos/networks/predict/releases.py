"""The released models: the settings that a bare state dict does not record, and how their makers sample them."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from lightning_cosmos.errors import InputError, UnavailableEncoder, optional_import

Family = Literal["Text2Image", "Video2World", "Predict2.5", "Anima"]


class Size(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float


class Release(NamedTuple):
    name: str  # NVIDIA's have their Hugging Face id after `nvidia/Cosmos-`, and then their stage
    family: Family
    width: int
    rope_scale: tuple[float, float, float]
    size: Size
    objective: Mapping[str, Any]  # arguments of `RectifiedFlow` if `is_flow`, else of `EDM`
    marks: tuple[str, ...] = ()  # in a source's name: the stage, and the start of the name of NVIDIA's file

    @property
    def is_flow(self) -> bool:
        return self.family in ("Predict2.5", "Anima")

    @property
    def network_family(self) -> Family:
        """As far as the network's shapes tell it."""
        return "Text2Image" if self.family == "Anima" else self.family

    @property
    def pipeline(self) -> str:
        """The hub id of a diffusers folder that has its encoders."""
        if self.family == "Anima":
            return "circlestone-labs/Anima-Base-v1.0-Diffusers"
        if self.family == "Predict2.5":
            return "nvidia/Cosmos-Predict2.5-2B@diffusers/base/post-trained"
        return f"nvidia/Cosmos-Predict2-2B-{self.family}"

    def negative_prompt(self) -> str | None:
        """None stands for no text, which is not the empty caption."""
        if self.family == "Text2Image" or not self.objective["guidance"]:
            return None
        if self.family == "Anima":
            return ""
        try:
            return optional_import("diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict").DEFAULT_NEGATIVE_PROMPT
        except InputError as error:
            raise UnavailableEncoder(str(error)) from error

    def size_of(self, source: str) -> Size:
        """Video2World comes in two sizes and two frame rates, which only a file's name tells."""
        match = re.search(r"(480|720)p-(10|16)fps[^/]*$", source) if self.family == "Video2World" else None
        if match is None:
            return self.size
        height, width = (432, 768) if match[1] == "480" else self.size[1:3]
        return Size(61 if match[2] == "10" else self.size.frames, height, width, float(match[2]))


_IMAGE, _VIDEO = Size(1, 768, 1360, 16.0), Size(93, 704, 1280, 16.0)
_EDM = {"scaling": "rectified_flow", "sigma_data": 1.0, "high_sigma_strategy": "log_uniform", "sigma_min": 0.002}
_TEXT2IMAGE, _VIDEO2WORLD = ({**_EDM, "guidance": guidance, "sampling_steps": 35} for guidance in (4.0, 7.0))
_SHIFT = {"sampler": "shift", "guidance": 7.0, "sampling_steps": 35, "conditional_frame_timestep": -1.0}
_KARRAS = _SHIFT | {"sampler": "karras", "conditional_frame_timestep": 0.1}
_DISTILLED = _KARRAS | {"sampler": "distilled", "guidance": 0.0, "sampling_steps": 4}
_EULER = {"shift": 1.0, "sampler": "euler", "sampling_shift": 3.0, "guidance": 3.0, "sampling_steps": 50}


def _predict2_5(size: str, width: int, stage: str, objective: Mapping[str, Any], file: str) -> Release:
    return Release(f"Predict2.5-{size}/{stage}", "Predict2.5", width, (1.0, 3.0, 3.0), _VIDEO, objective, (stage, file))


ANIMA = Release("Anima", "Anima", 2048, (1.0, 4.0, 4.0), Size(1, 1024, 1024, 16.0), _EULER)
# Where the width or the stage does not decide, the first of a family stands for it.
RELEASES = (
    Release("Predict2-2B-Text2Image", "Text2Image", 2048, (1.0, 4.0, 4.0), _IMAGE, _TEXT2IMAGE),
    Release("Predict2-0.6B-Text2Image", "Text2Image", 1280, (1.0, 4.0, 4.0), _IMAGE, _TEXT2IMAGE),
    Release("Predict2-14B-Text2Image", "Text2Image", 5120, (1.0, 4.0, 4.0), _IMAGE, _TEXT2IMAGE),
    Release("Predict2-2B-Video2World", "Video2World", 2048, (1.0, 3.0, 3.0), _VIDEO, _VIDEO2WORLD),
    Release("Predict2-14B-Video2World", "Video2World", 5120, (20 / 24, 2.0, 2.0), _VIDEO, _VIDEO2WORLD),
    _predict2_5("2B", 2048, "post-trained", _KARRAS, "81edfebe"),
    _predict2_5("2B", 2048, "pre-trained", _SHIFT, "d20b7120"),
    _predict2_5("2B", 2048, "distilled", _DISTILLED, "575edf0f"),
    _predict2_5("14B", 5120, "post-trained", _SHIFT, "e21d2a49"),
    _predict2_5("14B", 5120, "pre-trained", _SHIFT, "54937b8c"),
    ANIMA,
)


def _family(architecture: Mapping[str, Any]) -> Family | None:
    if architecture["crossattn_proj_in_channels"]:
        return "Predict2.5"
    by_channels: dict[int, Family] = {16: "Text2Image", 17: "Video2World"}  # the latents, and a mask of given frames
    return by_channels.get(architecture["in_channels"])


def _width(architecture: Mapping[str, Any]) -> int:
    return architecture["num_attention_heads"] * architecture["attention_head_dim"]


def identify(architecture: Mapping[str, Any]) -> Release | None:
    """The model of exactly these shapes. They do not show the training stage."""
    shapes = _family(architecture), _width(architecture)
    return next((release for release in RELEASES if (release.family, release.width) == shapes), None)


def nearest(architecture: Mapping[str, Any], source: str) -> Release | None:
    """The model of this family, at the stage that the source names last. One of no released width counts as 2B."""
    family = [release for release in RELEASES if release.family == _family(architecture)]
    candidates = [each for each in family if each.width == _width(architecture)] or family
    spelt = source.lower().replace("_", "-").replace("posttrained", "post-trained")
    spelt = re.sub(r"pretrained(?=[^/]*$)", "pre-trained", spelt)  # a folder of that name may hold any stage

    def place(release: Release) -> int:
        return max((spelt.rfind(mark) for mark in release.marks), default=-1)

    return max(candidates, key=place, default=None)
