"""Writing a Cosmos 3 folder: a copy of the base, in which the generator's tensors are replaced where they were."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.errors import log, require
from lightning_cosmos.networks import sources, weight_files
from lightning_cosmos.networks.cosmos3 import files
from lightning_cosmos.networks.cosmos3.files import PIPELINE_FILE, SYSTEM_PROMPT_KEY
from lightning_cosmos.networks.weight_files import DIFFUSERS_STEM, EXPORT_VERSION, EXPORT_VERSION_KEY

_ROOT_INDEX = "model.safetensors.index.json"  # NVIDIA's loader takes it before the transformer's own
_ACTION_SETTINGS = ("action_gen", "action_dim", "num_embodiment_domains")


def write_folder(weights: Mapping[str, Tensor], config: Mapping[str, Any], prediction: str, place: str) -> None:
    """For a generator that has no base, and so no text tower."""
    weight_files.write_safetensors(weights, storage.join(place, f"{DIFFUSERS_STEM}.safetensors"))
    settings = {name: value for name, value in config.items() if name != "temporal_compression"}
    settings["patch_latent_dim"] = config["latent_channel"] * config["latent_patch_size"] ** 2
    notes = {EXPORT_VERSION_KEY: EXPORT_VERSION, **_notes(prediction)}
    _write_json({"_class_name": files.CLASS_NAME, **settings, **notes}, place, "config.json")


class BaseFolder:
    """A pipeline's folder, or only its transformer's."""

    def __init__(self, source: str) -> None:
        self.root = sources.locate_whole(source)
        self.transformer = sources.component(self.root, "transformer")
        self.config = files.read_config(str(self.root))
        self.main = weight_files.main_file(self.transformer)[0]
        self.shards = weight_files.shard_files(self.main)
        is_safe = all(shard.suffix == ".safetensors" for shard in self.shards)
        require(is_safe, f"{storage.redact(source)} has its weights in .bin files. Save them as safetensors.")

    @property
    def marker(self) -> str:
        """The file that makes a copy look whole."""
        return PIPELINE_FILE if (self.root / PIPELINE_FILE).exists() else "config.json"

    def names(self) -> set[str]:
        return {file.relative_to(self.root).parts[0] for file in self._files(self.root)}

    def _files(self, folder: Path) -> list[Path]:
        """Without other variants of the transformer's weights, which would be the untrained ones."""
        found = []
        for path in sorted(folder.iterdir()):
            is_weights = folder == self.transformer and not {".safetensors", ".bin"}.isdisjoint(path.suffixes)
            if not path.name.startswith(".") and (not is_weights or path in (self.main, *self.shards)):
                found += self._files(path) if path.is_dir() else [path]
        return found

    def write_copy(
        self,
        weights: Mapping[str, Tensor],
        config: Mapping[str, Any],
        prediction: str,
        system_prompt: bool | None,
        place: str,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Files in which nothing changes are copied as they are. Only tensors that have changed are cast to `dtype`."""
        stored = {shard: weight_files.read_weights(shard)[0] for shard in self.shards}
        known = {name for tensors in stored.values() for name in tensors}
        require(
            not any(".lora_" in name for name in known),
            f"{self.root} holds PEFT's adapters. Merge them with peft's merge_and_unload(), and give that as the base.",
        )
        new, last = {name: tensor for name, tensor in weights.items() if name not in known}, self.shards[-1]
        rewritten, growth = set(), 0
        for shard, tensors in stored.items():
            changed = {k: weights[k] for k, old in tensors.items() if k in weights and not _equal(weights[k], old)}
            if changed := changed | (new if shard == last else {}):
                changed = {name: tensor.to(dtype, copy=True) for name, tensor in changed.items()}
                weight_files.write_safetensors(tensors | changed, storage.join(place, self._name(shard)))
                growth += sum(t.nbytes - (tensors[k].nbytes if k in tensors else 0) for k, t in changed.items())
                rewritten.add(shard)
        edits = self._edited_indices(list(new), growth) | self._edited_settings(config, prediction, system_prompt)
        for file in self._files(self.root):
            if file in edits and edits[file] != files.read_json(file):
                _write_json(edits[file], place, self._name(file))
            elif file not in rewritten:
                storage.copy(file, storage.join(place, self._name(file)))

    def _name(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def _edited_indices(self, new: list[str], growth: int) -> dict[Path, dict[str, Any]]:
        edits = {}
        for file in {self.main, self.root / _ROOT_INDEX}:
            if file.suffix == ".json" and file.exists():
                index = edits[file] = files.read_json(file)
                places = index.setdefault("weight_map", {})
                if any("moe_gen" in name and file.parent / shard not in self.shards for name, shard in places.items()):
                    log.warning(f"{file} names other files than the transformer's, so its readers get the base model.")
                places |= dict.fromkeys(new, self.shards[-1].relative_to(file.parent).as_posix())
                if "total_size" in (index.get("metadata") or {}):
                    index["metadata"]["total_size"] += growth
        return edits

    def _edited_settings(
        self, config: Mapping[str, Any], prediction: str, system_prompt: bool | None
    ) -> dict[Path, dict[str, Any]]:
        settings = {name: value for name, value in self.config.items() if name != files.PREDICTION_KEY}
        settings |= {name: config[name] for name in _ACTION_SETTINGS if config["action_gen"]} | _notes(prediction)
        edits = {self.transformer / "config.json": settings}
        if system_prompt is not None and (file := self.root / PIPELINE_FILE).exists():
            edits[file] = files.read_json(file) | {SYSTEM_PROMPT_KEY: system_prompt}
        return edits


def _equal(new: Tensor, old: Tensor) -> bool:
    """In value. A tensor that has not changed keeps the precision that it was stored in."""
    return new.shape == old.shape and torch.equal(new.float(), old.float())


def _notes(prediction: str) -> dict[str, str]:
    return {} if prediction == "velocity" else {files.PREDICTION_KEY: prediction}


def _write_json(content: Mapping[str, Any], place: str, name: str) -> None:
    storage.write_bytes(storage.join(place, name), json.dumps(content, indent=2).encode())
