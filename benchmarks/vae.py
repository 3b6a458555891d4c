"""`WanTokenizer` beside diffusers' VAE, both in bf16, with the same random weights.

python -m benchmarks.vae
"""

import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peer import PeerVAE, write_random_vae
from benchmarks.timing import DEVICE, HAS_GPU, machine, timed
from lightning_cosmos.networks import WanTokenizer

# Clips, frames, height and width.
ENCODE = [(8, 33, 224, 224), (1, 45, 432, 768)] if HAS_GPU else [(2, 5, 16, 16)]
DECODE, LARGEST = ((1, 93, 432, 768), (1, 93, 704, 1280)) if HAS_GPU else ((1, 5, 16, 16), (1, 9, 16, 32))


def pixels(clips: int, *size: int) -> Tensor:
    """Smooth, as footage is."""
    return F.interpolate(255 * torch.rand(clips, 3, 4, 16, 16, device=DEVICE), size, mode="trilinear").byte()


def latents(clips: int, frames: int, height: int, width: int) -> Tensor:
    return torch.randn(clips, 16, 1 + frames // 4, height // 8, width // 8, device=DEVICE)


def main() -> None:
    print(machine())
    print("| Case | diffusers, ms | ours, ms | x peer | GiB | first call, s | diffusers' error | our error |")
    print("|-" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_random_vae(folder)
        ours = WanTokenizer(source=folder, dtype="bfloat16")
        peer, exact = PeerVAE(folder, torch.bfloat16), PeerVAE(folder, torch.float32)
        for name, size, make in [*(("encode", size, pixels) for size in ENCODE), ("decode", DECODE, latents)]:
            x = make(*size)
            calls = [partial(getattr(vae, name), x) for vae in (peer, ours)]
            theirs, own = (timed(call, repeats=3) for call in calls)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                truth = getattr(exact, name)(x).float()
            errors = " | ".join(f"{(call() - truth).norm() / truth.norm():.4f}" for call in calls)
            speed = f"{theirs.ms:.0f} | {own.ms:.0f} | {theirs.ms / own.ms:.2f}"
            print(f"| {name} {size} | {speed} | {own.gib:.1f} | {own.first_seconds:.1f} | {errors} |")
            del truth
        own = timed(partial(ours.decode, latents(*LARGEST)), repeats=1, warm_up=1)
        print(f"| decode {LARGEST} | | {own.ms:.0f} | | {own.gib:.1f} | {own.first_seconds:.1f} | | |")


if __name__ == "__main__":
    main()
