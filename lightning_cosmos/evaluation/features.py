"""DINOv2's features of single frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.errors import InputError, explained, optional_import, require

DINOV2 = "facebook/dinov2-small"
_FRAMES = 8  # of a clip; neighbours are too alike to add much
_SHORT_SIDE, _CROP = 256, 224
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FrameFeatures:
    def __init__(self, source: str) -> None:
        """`source` is a Hugging Face id or a folder."""
        transformers = optional_import("transformers")
        failure = explained(InputError, f"Cannot load {source}", "Give a folder that holds it as `features`.")
        with failure, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            require(config.model_type.startswith("dinov2"), f"{source} is no DINOv2 model. Use one, such as {DINOV2}.")
            model, report = transformers.AutoModel.from_pretrained(source, output_loading_info=True)
        require(not report["missing_keys"], f"{source} lacks some of its weights. Download it again.")
        self.model: Any = model.float().eval().requires_grad_(False)

    def __call__(self, clip: Tensor) -> Tensor:
        """The class token, (frames, width), of a few evenly spread frames of a uint8 clip (3, T, H, W)."""
        count = clip.shape[1]
        frames = clip[:, torch.linspace(count - 1, 0, min(count, _FRAMES)).round().long()].transpose(0, 1)
        size = [side * _SHORT_SIDE // min(frames.shape[2:]) for side in frames.shape[2:]]
        frames = F.interpolate(frames.cpu(), size, mode="bicubic", antialias=True)  # in 8 bits, as Pillow does
        frames = frames.to(clip.device).float() / 255
        top, left = ((side - _CROP) // 2 for side in size)
        mean, std = (frames.new_tensor(each)[:, None, None] for each in (_MEAN, _STD))
        pixels = (frames[..., top : top + _CROP, left : left + _CROP] - mean) / std
        return self.model.to(clip.device)(pixel_values=pixels).pooler_output.cpu()
