"""The peer: diffusers' Cosmos 3 transformer in a plain loop, with clipping and fused AdamW but no EMA or data loader.

It gets every help that needs no rewriting: a frozen text tower in bfloat16 that no gradient passes through, compiled
layers, and captions of one length, whose positions are packed once.
"""

from types import SimpleNamespace
from typing import Any

import torch
from diffusers import Cosmos3OmniPipeline, Cosmos3OmniTransformer

from benchmarks.timing import DEVICE, HAS_GPU, peak_gib, timed
from benchmarks.workloads import Result
from lightning_cosmos.networks import Cosmos3DiT
from tests import tiny_cosmos3

VOCABULARY = 131072 if HAS_GPU else 260


def random_transformer(architecture: dict[str, Any]) -> tuple[Cosmos3OmniTransformer, set[str]]:
    """With the names of its generator's weights."""
    generator = Cosmos3DiT(**architecture, meta_init=True)
    settings = {name: value for name, value in generator.config.items() if name != "temporal_compression"}
    with DEVICE:
        return Cosmos3OmniTransformer(**settings, vocab_size=VOCABULARY), set(generator.state_dict())


def write_random_folder(architecture: dict[str, Any], folder: str) -> None:
    random_transformer(architecture)[0].bfloat16().save_pretrained(f"{folder}/transformer")
    tiny_cosmos3.tokenizer().save_pretrained(f"{folder}/text_tokenizer")


def packed(net: Cosmos3OmniTransformer, latents: torch.Tensor, tokens: int) -> dict[str, Any]:
    """The arguments that stay the same from sample to sample."""
    owner = SimpleNamespace(transformer=net, vae_scale_factor_temporal=4)
    text = Cosmos3OmniPipeline._prepare_text_segment(owner, [0] * tokens, DEVICE)
    start = text.pop("vision_start_temporal_offset")
    video = Cosmos3OmniPipeline._prepare_vision_segment(owner, latents, False, start, 16.0, tokens, DEVICE)
    places = torch.cat([text.pop("text_mrope_ids"), video.pop("vision_mrope_ids")], dim=1)
    del video["num_vision_tokens"], video["num_noisy_vision_tokens"]
    return text | video | {"position_ids": places, "sequence_length": places.shape[1]}


def time_peer(
    architecture: dict[str, Any],
    shape: tuple[int, ...],
    text_tokens: int,
    samples: int,
    *,
    graphs: bool = False,
    checkpointing: bool = False,
) -> Result:
    net, trained = random_transformer(architecture)
    for name, weight in net.named_parameters():
        if name not in trained:
            weight.requires_grad_(False).data = weight.data.bfloat16()
    net.layers[0].register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), *inputs[1:]))
    if checkpointing:
        net.enable_gradient_checkpointing()
    for layer in net.layers if HAS_GPU else ():
        layer.compile(dynamic=False, mode="reduce-overhead" if graphs else None)
    parameters = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    for weight in parameters:  # CUDA graphs would overwrite a gradient that they had made
        weight.grad = torch.zeros_like(weight)
    x0 = torch.randn(1, *shape, device=DEVICE)
    fixed = packed(net, x0, text_tokens)

    def step() -> None:
        for _ in range(samples):
            torch.compiler.cudagraph_mark_step_begin()
            noise, sigma = torch.randn_like(x0), torch.rand((), device=DEVICE)
            timesteps = (1000 * sigma).expand(len(fixed["vision_mse_loss_indexes"]))
            with torch.autocast(DEVICE.type, torch.bfloat16):
                (velocity,) = net(
                    vision_tokens=[torch.lerp(x0, noise, sigma)], vision_timesteps=timesteps, **fixed
                ).sample
            ((velocity - (noise - x0)).square().mean() / samples).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return Result(1000 * samples / timed(step, 3, warm_up=1).ms, *peak_gib())
