"""The peer: diffusers' transformer in a plain loop, with clipping and fused AdamW but no EMA and no data loading."""

import statistics
import time

import torch
from diffusers import CosmosTransformer3DModel

from benchmarks.workloads import Result, Workload
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.lora import TARGETS
from lightning_cosmos.networks.predict.layouts import to_diffusers_config


def time_peer(
    workload: Workload, batch: int, accumulation: int, *, compile: bool, checkpointing: bool, lora: bool, steps: int = 3
) -> Result:
    config = to_diffusers_config(CosmosDiT(meta_init=True).config)
    # The padding mask goes in with the condition mask: the same work, with no need for torchvision.
    with torch.device("cuda"):
        net = CosmosTransformer3DModel.from_config({**config, "in_channels": 18, "concat_padding_mask": False})
    if lora:
        from peft import LoraConfig

        net.requires_grad_(False)
        net.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=list(TARGETS)))
    if checkpointing:
        net.enable_gradient_checkpointing()
    for block in net.transformer_blocks if compile else ():
        block.compile(dynamic=False)
    parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    x0 = torch.randn(batch, *workload.latents, device="cuda")
    text = torch.randn(batch, *workload.text, device="cuda", dtype=torch.bfloat16)
    masks = torch.zeros_like(x0[:, :2])
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(1 + steps):
        began = time.perf_counter()
        for _ in range(accumulation):
            noise, sigma = torch.randn_like(x0), torch.rand_like(x0[:, :1, :, :1, :1])
            with torch.autocast("cuda", torch.bfloat16):
                velocity = net(torch.lerp(x0, noise, sigma), sigma, text, condition_mask=masks).sample
            ((velocity - (noise - x0)).square().mean() / accumulation).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    peaks = (torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30)
    return Result(batch * accumulation / statistics.median(seconds[1:]), *peaks)
