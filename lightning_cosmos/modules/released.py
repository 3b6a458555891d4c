"""A released model as its makers run it, with no config and no run."""

import os
from typing import Any

import torch
from torch import nn

from lightning_cosmos import storage
from lightning_cosmos.diffusion import Conditioning, Cosmos3Flow
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules.actions.bridge import has_action_layers, release_with_actions
from lightning_cosmos.modules.actions.module import ActionModule
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.sampling_settings import objective_class
from lightning_cosmos.networks import (
    AnimaTextEncoder,
    Cosmos3DiT,
    Cosmos3TextEncoder,
    Reason1TextEncoder,
    T5TextEncoder,
    Wan22Tokenizer,
    WanTokenizer,
    sources,
)
from lightning_cosmos.networks.cosmos3.files import has_system_prompt
from lightning_cosmos.networks.recognition import (
    ANIMA,
    Release,
    by_shapes,
    has_text_adapter,
    is_released_file,
    named_release,
    network_of,
    recognise,
    recorded_release,
)

_TEXT_ENCODERS: dict[str, Any] = {"Predict2.5": Reason1TextEncoder, "Anima": AnimaTextEncoder}
_CONDITIONING: dict[str, dict[str, Any]] = {  # as in the shipped configs, so that the losses can be compared
    "Video2World": {"frame_dropout": 0.0},
    "Predict2.5": {"frame_probabilities": [0.5, 0.25, 0.25], "frame_dropout": 0.0},
    "Anima": {"text_dropout": 0.0},
}


def released_module(
    source: storage.Location, *, model: str | None = None, pipeline: storage.Location | None = None, **arguments: Any
) -> DiffusionModule:
    """A released model with its own objective, sampler, VAE and text encoder, ready to `generate`.

    Args:
        source: A diffusers pipeline folder, a Hugging Face id, or a single file. The encoders for a single file come
            from the model's pipeline on Hugging Face.
        model: Its name, such as `Predict2.5-2B/pre-trained`. By default it is recognised by its files and their names.
        pipeline: A diffusers folder or Hugging Face id to take the encoders from instead.
        arguments: Replace or add to those of the `DiffusionModule`.
    """
    source, ema = os.fspath(source), arguments.get("pretrained_ema")
    net = arguments.pop("net", None) or network_of(source, ema)
    if isinstance(net, Cosmos3DiT):
        require(model is None, f"{storage.redact(source)} is Cosmos 3, whose files tell its kind. Leave --model out.")
        parts = _cosmos3_parts(net, os.fspath(pipeline or source))
    else:
        release, pipeline = _release_and_pipeline(net, source, ema, model or release_with_actions(net), pipeline)
        log.info(f"Taking {storage.redact(source)} as {release.name}.")
        parts = _parts(release, pipeline)
        if has_action_layers(net):  # its captions are empty, and in Predict2 all zeros
            parts |= {"conditioning": None} | ({} if release.is_flow else {"text_encoder": None})
    module = (ActionModule if has_action_layers(net) else DiffusionModule)(
        **{**parts, **arguments}, net=net, pretrained=source
    )
    module.configure_model()
    return module.eval()


def require_encoders(source: str, pipeline: storage.Location | None) -> None:
    """Refuse now what `released_module` would fail on only when it first needs the VAE."""
    if not isinstance(net := network_of(source), Cosmos3DiT):
        _, pipeline = _release_and_pipeline(net, source, None, None, pipeline)
    pipeline = pipeline or source
    has_vae = (sources.locate(pipeline, "vae") / "vae").is_dir()
    require(has_vae, f"{storage.redact(pipeline)} has no VAE. Give the model's pipeline in --pretrained.")


def _release_and_pipeline(
    net: nn.Module, source: str, ema: bool | None, model: str | None, pipeline: storage.Location | None
) -> tuple[Release, str]:
    shown, shapes = storage.redact(source), by_shapes(net, source)
    release = named_release(model) if model else recognise(net, source)
    if release is None:
        raise InputError(f"{shown} is no released model, so its objective and encoders are unknown. Give its run.")
    if shapes and shapes.family != release.network_family:
        raise InputError(
            f"{shown} has the network of {shapes.family}, so it is not {release.name}. Name another model."
        )
    is_bare = not model and pipeline and release.family == "Text2Image" and recorded_release(source) is None
    if is_bare and has_text_adapter(os.fspath(pipeline or "")):  # then only the pipeline tells Anima's network
        release = ANIMA
    return release, os.fspath(pipeline or (release.pipeline if is_released_file(net, source, ema) else source))


def _parts(release: Release, pipeline: str) -> dict[str, Any]:
    text_encoder = _TEXT_ENCODERS.get(release.family, T5TextEncoder)
    return {
        "objective": objective_class(release)(sample_as=release.name, **release.objective),
        "tokenizer": WanTokenizer(source=pipeline),
        "text_encoder": text_encoder(source=pipeline, dtype=_text_dtype()),
        "conditioning": Conditioning(**_CONDITIONING.get(release.family, {})),
    }


def _cosmos3_parts(net: Cosmos3DiT, pipeline: str) -> dict[str, Any]:
    text_encoder = Cosmos3TextEncoder(source=pipeline, dtype=_text_dtype(), system_prompt=has_system_prompt(pipeline))
    return {
        "objective": Cosmos3Flow(loss_scale=10.0 if net.config["hidden_act"] == "relu2" else 1.0),  # Edge's and Nano's
        "tokenizer": Wan22Tokenizer(source=pipeline),
        "text_encoder": text_encoder,
        "conditioning": Conditioning(frame_probabilities=[0.7, 0.2, 0.1], frame_dropout=0.0, text_dropout=0.1),
    }


def _text_dtype() -> str:
    return "bfloat16" if torch.cuda.is_available() else "float32"
