"""PSNR and SSIM of uint8 clips (3, T, H, W), as scikit-image computes them by default."""

import math

import torch
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

MAX_PSNR = 60.0  # about the error of rounding to 8 bits; one still clip would otherwise make the mean infinite
WINDOW = 7
_K2 = 0.03 * (1 - 1 / WINDOW**2) ** 0.5  # torchmetrics divides a window's variance by n; this equals dividing by n - 1


def psnr(clip: Tensor, truth: Tensor) -> float:
    """In dB, from the mean squared error of all frames together."""
    return min(float(peak_signal_noise_ratio(clip.float(), truth.float(), data_range=255.0)), MAX_PSNR)


def psnr_of_error(mean_squared: float) -> float:
    return min(10 * math.log10(255**2 / mean_squared), MAX_PSNR) if mean_squared else MAX_PSNR


def ssim(clip: Tensor, truth: Tensor) -> float:
    """The mean over the frames, channels and all windows that lie inside the picture."""
    scores, edge = [], WINDOW // 2
    for frame, true in zip(clip.split(1, 1), truth.split(1, 1), strict=True):  # all at once would take gigabytes
        _, everywhere = structural_similarity_index_measure(
            frame.double(), true.double(), False, kernel_size=WINDOW, data_range=255.0, k2=_K2, return_full_image=True
        )
        scores.append(everywhere[..., edge:-edge, edge:-edge].mean())
    return float(torch.stack(scores).mean())


def pixel_scores(clip: Tensor, truth: Tensor) -> dict[str, float]:
    return {"psnr": psnr(clip, truth), **({"ssim": ssim(clip, truth)} if min(truth.shape[-2:]) >= WINDOW else {})}
