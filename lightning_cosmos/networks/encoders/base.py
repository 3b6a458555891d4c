import copy
import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import torch

from lightning_cosmos.errors import InputError, UnavailableEncoder, explained, require
from lightning_cosmos.networks import sources, weight_files
from lightning_cosmos.networks.encoders.vae_files import as_vae_folder
from lightning_cosmos.storage.recipes import Recorded
from lightning_cosmos.storage.redaction import redact

_NETWORKS = ("CosmosTransformer3DModel", "Cosmos3OmniTransformer")


class Encoder(Recorded):
    """A frozen part. It is no `nn.Module`, which keeps it out of checkpoints, the optimizer, the EMA and DDP.

    Subclasses are dataclasses: their fields are what configs, checkpoints and caches record. A field added later with
    `field(default=..., metadata={"added": True})` leaves existing caches valid while it has that default.
    """

    def fingerprint(self) -> str:
        """Differs whenever the outputs would. Caches are keyed by it."""
        settings = dataclasses.asdict(self)  # type: ignore[call-overload]
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if field.metadata.get("added") and settings[field.name] == field.default:
                del settings[field.name]
        return json.dumps([type(self).__name__, redact(settings)], sort_keys=True)

    def unload(self) -> None:
        """Free the weights until they are next needed."""


@dataclasses.dataclass(kw_only=True)
class PretrainedEncoder(Encoder):
    """Loads its weights at first use, so a run from a cache never does."""

    source: str | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        require(self.dtype in ("float32", "bfloat16", "float16"), "An encoder's dtype is float32, bfloat16 or float16.")
        self._model: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None}

    def portable(self) -> Self:
        """A copy whose source means the same from any directory."""
        other = copy.copy(self)
        other.source = sources.portable(self.source)
        return other

    def fingerprint(self) -> str:
        return Encoder.fingerprint(self.portable())

    def unload(self) -> None:
        self._model = None

    def _config(self, root: Path, part: str) -> tuple[Path, dict[str, Any]]:
        """The folder of this part of a pipeline, or `root` if that is the part itself, and its settings."""
        folder = as_vae_folder(root) if part == "vae" and root.is_file() else sources.component(root, part)
        file = folder / "config.json"
        config = json.loads(file.read_bytes()) if file.is_file() else None
        if not config or config.get("_class_name") in _NETWORKS or config.get("model_type") == "cosmos3_omni":
            option = "tokenizer" if part == "vae" else part
            raise InputError(f"{self.source} holds no {part}. Give a folder or hub id in --model.{option}.source.")
        return folder, config

    def _loading_options(self, folder: Path) -> dict[str, Any]:
        """For diffusers' and transformers' `from_pretrained`."""
        file, variant = weight_files.main_file(folder)
        weight_files.shard_files(file)  # names a missing shard or a pointer
        return {"variant": variant, "local_files_only": True, "output_loading_info": True}

    def _load(self, source: str) -> tuple[Any, dict[str, Any]]:
        """The model, and its library's report on the loading."""
        raise NotImplementedError

    def _checked_model(self) -> Any:
        name = type(self).__name__
        require(self.source, f"{name} needs a source: a local folder or a Hugging Face id.")
        failure = explained(InputError, f"{name} cannot load {self.source}", "Check its source.")
        with failure, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            model, report = self._load(str(self.source))
        if missing := sorted(report["missing_keys"]):  # the libraries would only warn, and use random values
            raise InputError(f"{self.source} lacks {missing[0]}, which {name} needs. Check its source.")
        return model.eval().requires_grad_(False)

    def model(self, device: torch.device) -> Any:
        if self._model is None:
            try:
                self._model = self._checked_model()
            except InputError as error:
                raise UnavailableEncoder(str(error)) from error
        if self._model.device != device:
            self._model.to(device)
        return self._model
