"""The peer: diffusers' transformer and VAE. It trains in a plain loop, with clipping and fused AdamW but no EMA."""

import torch
from diffusers import AutoencoderKLWan, CosmosTransformer3DModel
from torch import Tensor

from benchmarks.timing import ARCHITECTURE, DEVICE, HAS_GPU, peak_gib, timed
from benchmarks.workloads import POLICY_PIXELS, Result, Workload
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.lora import TARGETS
from lightning_cosmos.networks.predict.layouts import to_diffusers_config


def write_random_vae(folder: str) -> None:
    torch.manual_seed(0)
    AutoencoderKLWan(**{} if HAS_GPU else {"base_dim": 8}).save_pretrained(folder)


class PeerVAE:
    """From uint8 pixels to normalised latents and back."""

    def __init__(self, folder: str, dtype: torch.dtype) -> None:
        self.model = AutoencoderKLWan.from_pretrained(folder, torch_dtype=dtype).to(DEVICE).requires_grad_(False)
        statistics = torch.tensor([self.model.config.latents_mean, self.model.config.latents_std], device=DEVICE)
        self.mean, self.std = statistics[..., None, None, None]

    def encode(self, pixels: Tensor) -> Tensor:
        return (self.model.encode((pixels / 127.5 - 1).to(self.model.dtype)).latent_dist.mode() - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        signed = self.model.decode((latents * self.std + self.mean).to(self.model.dtype)).sample
        return (127.5 * (signed.float() + 1)).round().byte()


def peer_network(*, compile: bool, checkpointing: bool = False, lora: bool = False) -> CosmosTransformer3DModel:
    config = to_diffusers_config(CosmosDiT(meta_init=True, **ARCHITECTURE).config)
    # The padding mask goes in with the condition mask: the same work, with no need for torchvision.
    with DEVICE:
        net = CosmosTransformer3DModel.from_config({**config, "in_channels": 18, "concat_padding_mask": False})
    if lora:
        from peft import LoraConfig

        net.requires_grad_(False)
        net.add_adapter(LoraConfig(r=32, lora_alpha=32, target_modules=list(TARGETS)))
    if checkpointing:
        net.enable_gradient_checkpointing()
    for block in net.transformer_blocks if compile and HAS_GPU else ():
        block.compile(dynamic=False)
    return net


def time_peer(
    workload: Workload, batch: int, accumulation: int, *, steps: int = 3, vae: str | None = None, **options: bool
) -> Result:
    """There is no data loader. With a `vae`, each batch is encoded from pixels that are on the GPU already."""
    net, encoder = peer_network(**options), PeerVAE(vae, torch.bfloat16) if vae else None
    parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    latents = torch.randn(batch, *workload.latents, device=DEVICE)
    pixels = torch.randint(256, (batch, *POLICY_PIXELS), dtype=torch.uint8, device=DEVICE) if encoder else None
    text = torch.randn(batch, *workload.text, device=DEVICE, dtype=torch.bfloat16)
    masks = torch.zeros_like(latents[:, :2])

    def step() -> None:
        for _ in range(accumulation):
            x0 = encoder.encode(pixels) if encoder else latents
            noise, sigma = torch.randn_like(x0), torch.rand_like(x0[:, :1, :, :1, :1])
            with torch.autocast(DEVICE.type, torch.bfloat16):
                velocity = net(torch.lerp(x0, noise, sigma), sigma, text, condition_mask=masks).sample
            ((velocity - (noise - x0)).square().mean() / accumulation).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Result(1000 * batch * accumulation / timed(step, steps, warm_up=1).ms, *peak_gib())
