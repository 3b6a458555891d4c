"""Sampling with the 2B model beside diffusers: one guided step of a long clip, and a policy's observation to actions.

python -m benchmarks.sampling [step] [acting]
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import torch

from benchmarks.peer import PeerVAE, peer_network, write_random_vae
from benchmarks.timing import ARCHITECTURE, DEVICE, HAS_GPU, Timing, in_own_process, machine, timed
from benchmarks.workloads import LONG_CLIP, POLICY_PIXELS, REFERENCE
from lightning_cosmos.modules import DiffusionModule, PolicyModule
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.networks import CosmosDiT, HashTextEncoder, WanTokenizer
from lightning_cosmos.robots import Policy, Robot

STEPS, GUIDANCE = 5, 7.0
SIZE = POLICY_PIXELS[-1]
FRAMES_GIVEN = 4  # to a policy: a blank, the state and two pictures
OBSERVATION = {name: np.zeros((SIZE, SIZE, 3), np.uint8) for name in ("wrist", "front")}
OBSERVATION |= {"state": np.zeros(9, np.float32), "task": "put the bowl on the plate"}


def on_device(kind: type[DiffusionModule], dtype: Precision, **options: object) -> DiffusionModule:
    with DEVICE:
        module = kind(net=CosmosDiT(**ARCHITECTURE), **options)
        module.configure_model()
    module.round_for_sampling(DEVICE, dtype)
    return module.to(DEVICE).eval()


def our_step(dtype: Precision, vae: str) -> Timing:
    module = on_device(DiffusionModule, dtype)
    latents, text = torch.randn(1, *LONG_CLIP.latents, device=DEVICE), torch.randn(1, *LONG_CLIP.text, device=DEVICE)
    inputs = ModelInputs(latents, text, torch.arange(latents.shape[2], device=DEVICE)[None] < 1, extra={})
    with module.inference(dtype, HAS_GPU):
        result = timed(partial(module.generate_latents, inputs, STEPS, GUIDANCE, 0, -text), repeats=2, warm_up=1)
    return result._replace(ms=result.ms / STEPS)


def our_acting(dtype: Precision, vae: str) -> Timing:
    encoders = {"tokenizer": WanTokenizer(source=vae, dtype="bfloat16"), "text_encoder": HashTextEncoder(dim=1024)}
    module = on_device(PolicyModule, dtype, **encoders)
    widths = {"actions": 7, "proprio": 9}
    statistics = {
        f"{name}_{end}": [x] * width for name, width in widths.items() for end, x in (("min", -1), ("max", 1))
    }
    sizes = {"action_width": 7, "chunk_size": 16 if HAS_GPU else 2, "height": SIZE, "width": SIZE}
    module.robot = Robot(cameras=["wrist", "front"], state={"state": 9}, statistics=statistics, **sizes)
    policy = Policy(module, steps=STEPS, dtype=dtype, compile=HAS_GPU)
    return timed(partial(policy.predict, OBSERVATION, imagine=False), repeats=20, warm_up=3)


def peer_sampler(texts: int) -> object:
    """Euler steps, with one call of the network for each text, as in diffusers' pipelines."""
    net = peer_network(compile=True).bfloat16()
    embeddings = torch.randn(texts, 1, *REFERENCE.text, device=DEVICE, dtype=torch.bfloat16)

    @torch.no_grad()
    def sample(x: torch.Tensor) -> torch.Tensor:
        masks = torch.zeros_like(x[:, :2]).bfloat16()
        for step in range(STEPS):
            sigma = torch.full_like(masks[:, :1, :, :1, :1], 1 - step / STEPS)
            first, *other = (net(x.bfloat16(), sigma, text, condition_mask=masks).sample for text in embeddings)
            x = x - (first + GUIDANCE * (first - other[0]) if other else first) / STEPS
        return x

    return sample


def peer_step(vae: str) -> Timing:
    result = timed(partial(peer_sampler(2), torch.randn(1, *LONG_CLIP.latents, device=DEVICE)), repeats=2, warm_up=1)
    return result._replace(ms=result.ms / STEPS)


def peer_acting(vae: str) -> Timing:
    """It encodes only the frames that are given, as we do. NVIDIA's policy encodes all 33."""
    sample, encoder = peer_sampler(1), PeerVAE(vae, torch.bfloat16)
    pixels = torch.zeros(1, 3, 4 * FRAMES_GIVEN - 3, SIZE, SIZE, dtype=torch.uint8)

    def act() -> torch.Tensor:
        x = torch.randn(1, *REFERENCE.latents, device=DEVICE)
        x[:, :, :FRAMES_GIVEN] = encoder.encode(pixels.to(DEVICE))
        return sample(x)[:, :, FRAMES_GIVEN].cpu()

    return timed(act, repeats=20, warm_up=3)


CASES = {"step": (peer_step, our_step), "acting": (peer_acting, our_acting)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    names = parser.parse_args().cases or CASES
    print(f"{machine()}\n| Case | ms | x peer | GiB | first call, s |\n{'|-' * 5}|")
    with tempfile.TemporaryDirectory() as vae:
        write_random_vae(vae)
        for name in names:
            peer, ours = CASES[name]
            sides = {"diffusers": peer} | {dtype: partial(ours, dtype) for dtype in ("bfloat16", "float8")}
            results = {}
            for side, function in sides.items():
                ms, gib, first = results[side] = in_own_process(function, vae)
                ratio = results["diffusers"].ms / ms
                print(f"| {name}, {side} | {ms:.1f} | {ratio:.2f} | {gib:.1f} | {first:.0f} |", flush=True)


if __name__ == "__main__":
    main()
