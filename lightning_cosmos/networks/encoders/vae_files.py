"""The Wan2.1 VAE as one file, as NVIDIA, Wan and ComfyUI keep it."""

import json
from pathlib import Path

from lightning_cosmos import storage
from lightning_cosmos.errors import optional_import
from lightning_cosmos.networks import weight_files
from lightning_cosmos.storage.tensor_files import write_tensors

_FIRST_LAYER, _LATENT_LAYER = "encoder.conv_in.weight", "post_quant_conv.weight"


def as_vae_folder(file: Path) -> Path:
    """A diffusers folder with the file's weights, made once in the user's cache. A file of no VAE comes back itself."""
    if file.name.startswith(weight_files.DIFFUSERS_STEM) and file.with_name("config.json").exists():
        return file.parent
    status = file.stat()
    folder = storage.cache_dir("vae", f"{file.resolve()} {status.st_size} {status.st_mtime_ns}")
    if (folder / "config.json").exists():
        return folder
    state = weight_files.read_weights(file)[0]
    if not isinstance(state, dict) or not state.keys() & {_FIRST_LAYER, "encoder.conv1.weight"}:
        return file
    weights = optional_import("diffusers.loaders.single_file_utils").convert_wan_vae_to_diffusers(state)
    is_wan = weights[_FIRST_LAYER].ndim == 5
    config = {  # diffusers' defaults are the rest of the architecture, and the latents' statistics
        "_class_name": "AutoencoderKLWan" if is_wan else "AutoencoderKL",
        "base_dim": len(weights[_FIRST_LAYER]),
        "z_dim": len(weights.get(_LATENT_LAYER, ())),
    }
    write_tensors(weights, str(folder / f"{weight_files.DIFFUSERS_STEM}.safetensors"), {"format": "pt"})
    storage.write_bytes(folder / "config.json", json.dumps(config).encode())  # last, as it marks the folder whole
    return folder
