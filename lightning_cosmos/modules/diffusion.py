import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_cosmos import contracts, internals
from lightning_cosmos.contracts import Batch, derive_seed
from lightning_cosmos.diffusion import Conditioning, Objective, RectifiedFlow
from lightning_cosmos.diffusion import conditioning as conditioning_draws
from lightning_cosmos.diffusion.conditioning import first_frames
from lightning_cosmos.diffusion.objective import DRAWS, Net, guided
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.modules.sizes import check_size
from lightning_cosmos.networks import CosmosDiT, LoRA, PixelTokenizer, TextEncoder, Tokenizer
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.fast.path import WeightLender
from lightning_cosmos.networks.lora import Projection, is_adapter
from lightning_cosmos.networks.predict.pretrained import open_pretrained
from lightning_cosmos.networks.sources import portable
from lightning_cosmos.parallel import sharding
from lightning_cosmos.storage.redaction import redact

BASE_KEY = "cosmos_lora_base"
SOURCE_KEY = "cosmos_pretrained"


class DiffusionModule(CosmosModule):
    """Trains a diffusion transformer on images and video, and draws from it.

    Args:
        net: The network: a `CosmosDiT`, or any module that is called like one. With `pretrained` it may be left out.
        objective: The loss and its sampler. By default rectified flow.
        tokenizer: Maps pixels to latents. By default training is on pixels.
        text_encoder: Encodes captions, unless batches bring `t5_text_embeddings`.
        conditioning: Given frames and dropout in training.
        pretrained: Released weights to start from: a diffusers folder, a Hugging Face id, or NVIDIA's `.pt`.
        pretrained_ema: In a `.pt`, take `net_ema.` (true) or `net.` (false). By default the average, if it is there.
        lora: Train adapters only.
        cuda_graphs: Replay the blocks as CUDA graphs where that is possible. It pays on short clips and on images.
    """

    def __init__(
        self,
        *,
        net: nn.Module | None = None,
        objective: Objective | None = None,
        tokenizer: Tokenizer | None = None,
        text_encoder: TextEncoder | None = None,
        conditioning: Conditioning | None = None,
        pretrained: str | None = None,
        pretrained_ema: bool | None = None,
        lora: LoRA | None = None,
        cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(net is not None or pretrained, "The model needs `net` or `pretrained` (--model.pretrained PATH_OR_ID).")
        require(net is None or isinstance(net, CosmosDiT) or not pretrained, "`pretrained` needs a CosmosDiT as `net`.")
        self.objective = objective or RectifiedFlow()
        self.tokenizer = tokenizer or PixelTokenizer()
        self.text_encoder = text_encoder
        self.conditioning = conditioning or Conditioning()
        self.pretrained = pretrained and str(pretrained)
        self.pretrained_ema = pretrained_ema
        self.lora = lora
        self.cuda_graphs = cuda_graphs
        for encoder in (self.tokenizer, text_encoder):
            if isinstance(encoder, PretrainedEncoder) and encoder.source is None:
                encoder.source = self.pretrained
        if net is None:
            net = CosmosDiT(**open_pretrained(str(pretrained), pretrained_ema).architecture, meta_init=True)
        self.net = net
        if lora is not None:
            lora.attach(net)
        self._base: str | None = None  # fingerprint of the frozen weights, while they are just the pretrained ones
        self._validation_batch = 0
        self._weight_lender = WeightLender()
        self.clip_size: tuple[int, ...] | None = None  # frames, height and width in training, if known

    # Weights

    def init_weights(self, device: torch.device) -> None:
        trainer = internals.attached_trainer(self)
        if trainer and isinstance(self.net, CosmosDiT):
            self.net.init_seed = trainer.strategy.broadcast(self.net.init_seed)
        super().init_weights(device)
        # Autocast would round frozen matrices to bf16 at every use. Doing it once halves their memory.
        reloadable = self.lora and (self._base or not self.init_from and not self.pretrained)
        if reloadable and trainer and trainer.precision == "bf16-mixed" and not sharding.fsdp_units(self):
            for layer in self.net.modules():
                if isinstance(layer, Projection):
                    layer.weight.data = layer.weight.data.bfloat16()

    def cpu(self) -> Any:
        """Lightning calls this however a run ends."""
        self._weight_lender.drop()  # in case DDP's hooks, which refer to it, outlive the run
        self._weight_lender = WeightLender()
        return super().cpu()

    def train(self, mode: bool = True) -> Any:
        if not mode:  # validation and previews may need the memory
            self._weight_lender.drop()
        return super().train(mode)

    def load_start_weights(self) -> None:
        if self.pretrained and isinstance(self.net, CosmosDiT) and (self.lora or not self._resumes()):
            base = open_pretrained(self.pretrained, self.pretrained_ema, self.net.config)
            self.net.check_weights(base.weights, self.pretrained, base.name_in_file)
            self.net.load_weights(base.weights)
            self._base = base.fingerprint() if self.lora else None
        super().load_start_weights()

    def _frozen_names(self) -> set[str]:
        return {name for name in self.state_dict() if name.startswith("net.") and not is_adapter(name)}

    def optional_weights(self, checkpoint: Mapping[str, Any]) -> set[str]:
        if BASE_KEY in checkpoint:
            self._check_base(checkpoint[BASE_KEY])
            return self._frozen_names()
        self._base = None  # the checkpoint's weights replace it, so ours must store them
        return {name for name in self.state_dict() if is_adapter(name)}

    def _check_base(self, stored: Mapping[str, str]) -> None:
        require(
            self._base == stored["fingerprint"],
            f"This checkpoint holds only LoRA adapters for {stored['source']}, and the model has "
            f"{'other weights' if self._base else 'no such base'}. Set `pretrained` to that base, `lora` as it was.",
        )

    def init_args(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("net", "objective", "conditioning", "lora", "pretrained_ema")}
        parts["cuda_graphs"] = self.cuda_graphs
        for name in ("tokenizer", "text_encoder"):
            encoder = parts[name] = getattr(self, name)
            if isinstance(encoder, PretrainedEncoder):
                parts[name] = dataclasses.replace(encoder, source=portable(encoder.source))
        return {**super().init_args(), **parts, "pretrained": portable(self.pretrained) if self._base else None}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        source = checkpoint[SOURCE_KEY] = redact(portable(self.pretrained))
        if self._base:
            for name in self._frozen_names():
                del checkpoint["state_dict"][name]
            checkpoint[BASE_KEY] = {"source": source, "fingerprint": self._base}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.clip_size = self.clip_size or tuple(contracts.trained_on(checkpoint).get("clip_size", ())) or None
        own, optional = self.state_dict(), self.optional_weights(checkpoint)
        if BASE_KEY in checkpoint:
            checkpoint["state_dict"] = {**{name: own[name] for name in optional}, **checkpoint["state_dict"]}

    # Batches

    def setup(self, stage: str) -> None:
        if size := getattr(self.trainer.datamodule, "clip_size", None):  # type: ignore[attr-defined]
            self.check_size(*size)
            self.clip_size = size

    def check_size(self, frames: int, height: int, width: int) -> None:
        """Refuse a size in pixels that the tokenizer or the network cannot take, naming the nearest that they can."""
        check_size((frames, height, width), self.tokenizer, self.net)

    def is_image_batch(self, batch: Batch) -> bool:
        require(
            isinstance(batch, Mapping) and (contracts.IMAGES in batch) != (contracts.VIDEO in batch),
            "A batch must be a dict with exactly one of `video` (B, C, T, H, W) and `images` (B, C, H, W).",
        )
        return contracts.IMAGES in batch

    def _clips(self, batch: Batch) -> Tensor:
        return batch[contracts.IMAGES].unsqueeze(2) if self.is_image_batch(batch) else batch[contracts.VIDEO]

    def _latent_size(self, batch: Batch) -> tuple[int, ...]:
        clips = self._clips(batch)
        return self.tokenizer.latent_size(*clips.shape[2:]) if clips.dtype == torch.uint8 else tuple(clips.shape[2:])

    def _encode(self, clips: Tensor) -> Tensor:
        if clips.dtype != torch.uint8:
            return clips.to(torch.promote_types(clips.dtype, torch.float32))
        self.check_size(*clips.shape[2:])
        return self.tokenizer.encode(clips)

    def embed(self, captions: str | Sequence[str] | Tensor) -> Tensor:
        """(B, tokens, width) on the module's device. Embeddings pass through."""
        if isinstance(captions, Tensor):
            return captions.to(self.device)
        if self.text_encoder is None:
            raise InputError("There is no text encoder and no text embedding. Set `text_encoder`, or give embeddings.")
        return self.text_encoder.encode([captions] if isinstance(captions, str) else captions, self.device)

    def _text(self, batch: Batch) -> Tensor:
        if contracts.TEXT_EMBEDDINGS in batch:
            return batch[contracts.TEXT_EMBEDDINGS]
        return self.embed(batch.get(contracts.CAPTION) or [""] * len(self._clips(batch)))

    def _bind(self, text: Tensor, given_BT: Tensor, padding_mask: Tensor | None = None) -> Net:
        return lambda x, t: self.net(x, t, text, condition_mask=given_BT, padding_mask=padding_mask).to(x.dtype)

    def _normals(self, seeds: Sequence[int], count: int) -> Tensor:
        """A row of standard normal numbers for each seed, whatever else is in the batch."""
        generator = torch.Generator(self.device)
        options: dict[str, Any] = {"device": self.device, "dtype": torch.float32}
        return torch.stack([torch.randn(count, generator=generator.manual_seed(int(s)), **options) for s in seeds])

    def _seeds(self, batch: Batch, count: int) -> Sequence[int]:
        if contracts.SAMPLE_SEED in batch:
            return batch[contracts.SAMPLE_SEED]
        place = ("train", self.global_step) if self.training else ("validate",)  # someone else's loader
        trainer = internals.attached_trainer(self)
        number = internals.micro_batch(trainer) if trainer and trainer.training else self._validation_batch
        return [derive_seed(torch.initial_seed(), *place, number, self.global_rank, i) for i in range(count)]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | Mapping[str, Tensor]:
        with self._weight_lender.lending(self):
            return self.loss(batch)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if self.cuda_graphs:  # here, as a subclass's `training_step` may leave ours out
            self._weight_lender.explain_unused_graphs()
        super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor | Mapping[str, Tensor]:
        self._validation_batch = batch_idx
        return self.loss(batch)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        latents, text = self._encode(self._clips(batch)), self._text(batch)
        B, _, T = latents.shape[:3]
        sizes = [DRAWS, conditioning_draws.DRAWS, latents[0].numel()]
        normals = self._normals(self._seeds(batch, B), sum(sizes)).to(latents.dtype)
        for_level, for_conditions, noise = normals.split(sizes, dim=1)
        if contracts.CONDITION_MASK in batch:
            given_BT = batch[contracts.CONDITION_MASK].bool()
        elif contracts.NUM_CONDITIONAL_FRAMES in batch:
            given_BT = first_frames(
                torch.as_tensor(batch[contracts.NUM_CONDITIONAL_FRAMES]).to(self.device).expand(B), T
            )
        else:
            given_BT = self.conditioning.given_frames(for_conditions, T)
        if self.training:
            text = text * self.conditioning.keeps_text(for_conditions)[:, None, None]
        sigma_BT = self.objective.noise_levels(for_level, T)[:, None].expand(B, T)
        net = self._bind(text, given_BT, batch.get(contracts.PADDING_MASK))
        return self.objective.losses(net, latents, noise.reshape(latents.shape), sigma_BT, given_BT)

    def tokens_per_batch(self, batch: Batch) -> int:
        known = isinstance(self.net, CosmosDiT)
        return len(self._clips(batch)) * self.net.tokens(self._latent_size(batch)) if known else 0  # type: ignore[operator]

    def flops_per_batch(self, batch: Batch) -> float:
        if not isinstance(self.net, CosmosDiT):
            return 0.0
        text = batch.get(contracts.TEXT_EMBEDDINGS)
        text_tokens = text.shape[1] if text is not None else getattr(self.text_encoder, "max_length", 0)
        return len(self._clips(batch)) * self.net.training_flops(self._latent_size(batch), text_tokens)

    # Sampling

    def sample_size(self, frames: int | None, height: int | None, width: int | None) -> tuple[int, int, int]:
        """These, with the training size for those that are None."""
        known = zip((frames, height, width), self.clip_size or (None,) * 3, strict=True)
        size: Any = tuple(trained if chosen is None else chosen for chosen, trained in known)
        require(None not in size, "The size of the training clips is not known. Give num_frames, height and width.")
        self.check_size(*size)
        return size

    @torch.no_grad()
    def generate(
        self,
        prompts: str | Sequence[str] | Tensor,
        *,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        given: Tensor | None = None,
        negative_prompt: str | Tensor | None = None,
        steps: int = 35,
        guidance: float = 0.0,
        seed: int = 0,
    ) -> Tensor:
        """Draw uint8 clips (B, 3, T, H, W), by default of the size that it trained on.

        Args:
            prompts: Captions, or their embeddings (B, tokens, width).
            num_frames: Frames of each clip, the given ones included; 1 draws images.
            height: In pixels.
            width: In pixels.
            given: uint8 frames (B or 1, 3, n, H, W) that the clips start with.
            negative_prompt: What guidance steers away from. By default no text.
            steps: Sampler steps.
            guidance: Guidance strength; 0 is none.
            seed: Clip i has the same noise for the same seed.
        """
        if self._placed_by is None:
            self.configure_model()
        self._weight_lender.drop()
        num_frames, height, width = self.sample_size(num_frames, height, width)
        require(isinstance(prompts, str) or len(prompts), "There are no prompts. Give one or more; they may be empty.")
        text = self.embed(prompts)
        if given is not None:
            given = torch.as_tensor(given)
            require(
                given.dtype == torch.uint8 and given.shape[3:] == (height, width) and given.shape[2] < num_frames,
                f"`given` is {given.dtype} {tuple(given.shape)}; use uint8 (B, 3, < {num_frames}, {height}, {width}).",
            )
            given = self._encode(given.to(self.device))
        negative = None if negative_prompt is None else self.embed(negative_prompt).expand(len(text), -1, -1)
        size = self.tokenizer.latent_size(num_frames, height, width)
        return self._draw(text, size, given, steps=steps, guidance=guidance, seed=seed, negative=negative)

    @torch.no_grad()
    def generate_like(self, batch: Batch, *, prompts: Sequence[str] | None, count: int, **options: Any) -> Tensor:
        """Draw clips of a batch's size, for `prompts` or its first captions, from its first frames if need be."""
        text = self.embed(prompts) if prompts else self._text(batch)[:count]
        size, given = self._latent_size(batch), None
        if self.conditioning.needs_frames and size[0] > 1:
            given = self._encode(self._clips(batch)[: len(text), :, :1])
            given = given[torch.arange(len(text)) % len(given)]
        return self._draw(text, size, given, **options)

    def _draw(
        self,
        text: Tensor,
        size: tuple[int, ...],
        given: Tensor | None,
        *,
        steps: int,
        guidance: float,
        seed: int,
        negative: Tensor | None = None,
    ) -> Tensor:
        require(steps >= 1, f"steps is {steps}; use 1 or more.")
        latents = torch.zeros(len(text), self.tokenizer.channels, *size, device=self.device, dtype=torch.float32)
        given_BT = torch.zeros(len(text), size[0], dtype=torch.bool, device=self.device)
        if given is not None:
            latents[:, :, : given.shape[2]] = given
            given_BT[:, : given.shape[2]] = True
        noise = self._normals([derive_seed("sample", seed, i) for i in range(len(text))], latents[0].numel())
        negative = torch.zeros_like(text) if negative is None else negative
        net = guided(self._bind(text, given_BT), self._bind(negative, given_BT), guidance)
        return self.tokenizer.decode(self.objective.sample(net, noise.view_as(latents), latents, given_BT, steps))
