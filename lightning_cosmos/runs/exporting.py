"""A run's weights for other people's code."""

import os
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import MODEL_FILE, prefix_beside
from lightning_cosmos.modules.start_weights import stored_parts
from lightning_cosmos.networks import Cosmos3DiT, lora_files
from lightning_cosmos.networks.cosmos3.files import PIPELINE_FILE, has_system_prompt
from lightning_cosmos.networks.cosmos3.folder import BaseFolder
from lightning_cosmos.networks.sources import WEIGHT_FILES
from lightning_cosmos.networks.weight_files import DIFFUSERS_STEM, EXTRA_FILE, LORA_FILE, write_safetensors
from lightning_cosmos.runs import export_weights
from lightning_cosmos.runs.export_weights import ExportWeights
from lightning_cosmos.runs.loading import is_a_model
from lightning_cosmos.runs.policy_exports import POLICY_FILES, write_policy_files
from lightning_cosmos.runs.staging import staged
from lightning_cosmos.storage.recipes import class_path

Format = Literal["diffusers", "lora", "nvidia", "comfyui", "kohya"]
Precision = Literal["float32", "bfloat16", "float16"]

# The formats that are one file: the endings that select them, and the name that the file gets inside a folder.
_FILES = {"lora": ((".safetensors",), LORA_FILE), "nvidia": ((".pt", ".pth"), MODEL_FILE)}
_FILES |= {name: ((".safetensors",), f"{name}_lora.safetensors") for name in ("comfyui", "kohya")}


def export_run(
    run: storage.Location,
    out: storage.Location,
    *,
    format: Format | None = None,
    dtype: Precision = "float32",
    ema: bool = True,
    pretrained: storage.Location | None = None,
    overwrite: bool = False,
    lora: lora_files.Choice = (),
) -> str:
    """Write a run's weights for other programs, as `cosmos export` does. Returns where they are.

    Args:
        run: A run folder, a checkpoint, or a model's weights.
        out: A folder, or for any format but `diffusers` also a file.
        format: By default `lora` for a `.safetensors` file, `nvidia` for a `.pt` or a robot's model other than
            Cosmos 3, else `diffusers`.
        dtype: The precision of the stored weights.
        ema: Use the EMA weights, if there are any.
        pretrained: Where the base model is now, if it has moved.
        overwrite: Replace an earlier export.
        lora: LoRA files to merge in: one, a list, or a dict of their strengths.
    """
    require(format in (None, *get_args(Format)), f"format is {format!r}; use {', '.join(get_args(Format))}.")
    require(dtype in get_args(Precision), f"dtype is {dtype!r}; use {', '.join(map(repr, get_args(Precision)))}.")
    place = storage.normalize(out)
    require(not place.endswith((".ckpt", ".bin")), f"Cannot export to {out}. Give a folder, a .pt or a .safetensors.")
    files = [storage.normalize(file) for file, _ in lora_files.strengths(lora)]
    checkpoint = {} if is_a_model(run) else open_weights(run)
    usual = _policy_format(checkpoint) or "diffusers"
    implied = next((name for name, (endings, _) in _FILES.items() if place.endswith(endings)), usual)
    layout = format or implied
    if layout in _FILES and not place.endswith(_FILES[layout][0]):
        place = storage.join(place, _FILES[layout][1])
    require(place not in files, f"{place} is one of the LoRA files to merge. Choose another place.")
    taken = storage.exists(place if layout in _FILES else storage.join(place, "config.json"))
    problem = "exists" if layout in _FILES else "has a config.json"
    require(overwrite or not taken, f"{place} {problem} already. Choose another place, or add --overwrite.")
    for name in POLICY_FILES if layout == usual == "nvidia" and not overwrite else ():
        beside = storage.join(storage.parent(place), prefix_beside(storage.name(place)) + name)
        require(not storage.exists(beside), f"{beside} exists already. Choose another place, or add --overwrite.")

    if checkpoint:
        weights = export_weights.of_a_run(checkpoint, ema, pretrained)
    else:
        weights = export_weights.of_a_model(os.fspath(run))
    has_adapters = weights.lora or (files and not checkpoint)
    whole_formats = "diffusers" if isinstance(weights.net, Cosmos3DiT) else "diffusers or nvidia"
    require(
        has_adapters or layout not in lora_files.FORMATS,
        f"This {'run' if checkpoint else 'model'} has no adapters. Use --format {whole_formats}.",
    )
    at_base = weights.source and storage.normalize(weights.source) in (place, place.removesuffix("/transformer"))
    role = "the base that this run's checkpoints need" if checkpoint else "the model that is being exported"
    require(not at_base, f"{place} is {role}. Choose another place.")
    if base := weights.base_folder(layout):
        _check_place(base, weights.pipeline, place, overwrite)
    _write(weights, lora, checkpoint, place, layout, getattr(torch, dtype), pretrained, base)
    _warn_of_gaps(weights, layout)
    if POLICY_KEY not in checkpoint:
        _warn_of_other_wording(weights, layout)
    return place


def _policy_format(checkpoint: dict[str, Any]) -> str | None:
    """For a robot's model, the format that has the robot's description beside the weights."""
    if POLICY_KEY not in checkpoint:
        return None
    is_cosmos3 = (stored_parts(checkpoint)["net"] or {}).get("class_path") == class_path(Cosmos3DiT)
    return "diffusers" if is_cosmos3 else "nvidia"


def _check_place(base: BaseFolder, source: str | None, place: str, overwrite: bool) -> None:
    """Both ways round, copying the base to `place` could replace or add to the base's own files."""
    root = base.root if storage.is_local(str(source)) else storage.normalize(str(source))
    ours, theirs = (f"{os.path.realpath(each) if storage.is_local(each) else each}/" for each in (place, root))
    replaced = sorted(base.names().intersection(storage.list_names(place)))
    require(
        not ours.startswith(theirs) and not any(theirs.startswith(f"{ours}{name}/") for name in replaced),
        f"{place} overlaps {storage.redact(str(source))}, which the export copies. Choose another place.",
    )
    require(
        overwrite or not replaced, f"{place} has {listed(replaced)} already. Choose another place, or add --overwrite."
    )


def _write(
    weights: ExportWeights,
    files: lora_files.Choice,
    checkpoint: dict[str, Any],
    place: str,
    layout: str,
    dtype: torch.dtype,
    pretrained: storage.Location | None,
    base: BaseFolder | None,
) -> None:
    changes, left = weights.adapters(files, layout) if layout in lora_files.FORMATS else (None, weights.outside)
    whole = {} if changes else weights.whole(files)
    whole |= weights.of_the_text_path() if layout == "nvidia" else {}
    notes = {"base_model": storage.redact(weights.source or "")} | ({"extra": EXTRA_FILE} if left else {})
    notes |= {"base_fingerprint": weights.base.fingerprint()} if weights.source else {}

    def cast(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {k: t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for k, t in tensors.items()}

    folder, file = (storage.parent(place), storage.name(place)) if layout in _FILES else (place, "")
    marker, extra = (file, f"{file}.{EXTRA_FILE}") if file else (base.marker if base else "config.json", EXTRA_FILE)
    copied = base.names() if base else set()
    policy_format, prefix = _policy_format(checkpoint), prefix_beside(file) if file else ""
    may_be_policy = layout == "nvidia" or (not file and isinstance(weights.net, Cosmos3DiT))
    of_policy = [prefix + name for name in POLICY_FILES if may_be_policy]

    def is_earlier(name: str) -> bool:
        is_shard = not file and name.startswith(DIFFUSERS_STEM)
        return (
            name in (marker, extra, *copied)
            or is_shard
            or (name in of_policy and storage.exists(f"{folder}/{of_policy[-1]}"))
        )

    with staged(folder, marker, is_earlier) as stage:
        if left:
            write_safetensors(cast(left), storage.join(stage, extra))
        target = storage.join(stage, file) if file else stage
        if changes:
            lora_files.write_lora(changes, layout, target, dtype, **notes)
        elif base and isinstance(net := weights.net, Cosmos3DiT):
            base.write_copy(whole, net.config, net.prediction, weights.system_prompt, target, dtype)
            for name in copied.intersection(of_policy):  # they describe the base, not these weights
                storage.remove(storage.join(stage, name))
        else:
            weights.net.write_weights(cast(whole), layout, target)
        if layout == policy_format:
            pipeline = weights.pipeline if PIPELINE_FILE in copied else None
            write_policy_files(checkpoint, storage.join(stage, prefix), pretrained, pipeline)
    if policy_format not in (None, layout):
        log.warning(f"the {layout} format has a policy's weights alone. For load_policy, use --format {policy_format}.")
    if left:
        beside = storage.redact(storage.join(folder, extra))
        log.warning(f"the {layout} format has no place for {listed(left)}. They are in {beside}.")
    if changes and changes.differences:
        log.warning(
            f"{listed(changes.differences, 2)} cannot be adapters, and are stored as differences. ComfyUI reads those; "
            "diffusers refuses the file, so give it --format diffusers."
        )


def _warn_of_other_wording(weights: ExportWeights, layout: str) -> None:
    """Readers of a Cosmos 3 export may give it other text than it trained on."""
    if not weights.templates:
        log.warning(
            "this run trained with templates false, which an export cannot record, so its readers add sentences on "
            "length and size to prose. In diffusers, give add_resolution_template=False, add_duration_template=False."
        )
    own = weights.system_prompt
    if layout == "lora" and own is not None and weights.source and own != has_system_prompt(weights.source):
        log.warning(
            f"this run trained with system_prompt {str(own).lower()}, unlike its base's default, and adapters cannot "
            f"record that. In diffusers, give use_system_prompt={own}. --format diffusers records it."
        )


def _warn_of_gaps(weights: ExportWeights, layout: str) -> None:
    if layout in lora_files.FORMATS and not weights.source:
        log.warning(
            "this export leaves out the frozen weights that the adapters were trained on, and the run names no "
            "`pretrained` model that holds them. --format diffusers or nvidia writes all weights."
        )
    if layout == "diffusers" and (weights.text_adapter or "").partition("@")[0].endswith(WEIGHT_FILES):
        log.warning(
            f"this export leaves out the text adapter of {storage.redact(weights.text_adapter)}, which may not be that "
            "of Anima's pipeline. --format nvidia holds it."
        )
    if layout == "diffusers" and isinstance(weights.net, Cosmos3DiT) and not weights.pipeline:
        log.warning(
            "this export has the generator alone, as the run names no Cosmos 3 folder with a text tower. "
            "--model.pretrained takes it; diffusers' pipeline does not."
        )
    if weights.net.prediction != "velocity":
        log.warning(
            f"these weights predict the {weights.net.prediction}. Other programs will take it for the velocity."
        )
    added, kind = sorted(weights.own.keys() - weights.net.state_dict().keys()), type(weights.net).__name__
    if added or weights.is_subclass:
        unused = f", and will not use {listed(added)}" if added else ""
        log.warning(f"other programs read this as a plain {kind}, without your subclass's code{unused}.")
