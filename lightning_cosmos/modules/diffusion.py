"""The one training step."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_cosmos import internals
from lightning_cosmos.contracts import Batch
from lightning_cosmos.diffusion import Conditioning, Objective, RectifiedFlow
from lightning_cosmos.diffusion.conditioning import CONDITION_DRAWS
from lightning_cosmos.diffusion.objective import DRAWS, bind
from lightning_cosmos.errors import log, require
from lightning_cosmos.evaluation.keys import LEVEL_COUNT
from lightning_cosmos.modules.fixed_levels import at_fixed_levels
from lightning_cosmos.modules.generation import Generation
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.networks import LoRA, PixelTokenizer, TextEncoder, Tokenizer
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.fast.matrices import Shortcuts
from lightning_cosmos.networks.recognition import network_of


class DiffusionModule(Generation):
    """Trains a diffusion model on images and video, and samples from it. It also takes `CosmosModule`'s arguments.

    Args:
        net: A `Network` such as `CosmosDiT`, or any module called like one. With `pretrained` it may be left out.
        objective: The loss and its sampler. By default rectified flow.
        tokenizer: Maps pixels to latents. By default training is on pixels.
        text_encoder: Encodes captions, unless batches bring `t5_text_embeddings`.
        conditioning: Given frames and dropout in training.
        pretrained: Released weights to start from: a diffusers folder, a Hugging Face id, or NVIDIA's `.pt`.
        pretrained_ema: In a `.pt`, take `net_ema.` (true) or `net.` (false). By default the EMA, if it is there.
        pretrained_rope_scale: The `rope_scale` of a single file that is neither a released model nor our export.
        pretrained_lora_alpha: The `lora_alpha` of PEFT adapters in the file, which are merged into it. 0 drops them.
        lora: Train adapters only, and any parts of `net` that `pretrained` lacks.
        cuda_graphs: Replay the blocks as CUDA graphs where that is possible. It pays on short clips and on images.
        extra_inputs: Keys of the batch, such as a camera pose, that the network gets as keyword arguments.
        val_noise_levels: Validate each sample at so many fixed noise levels. By default at one random level.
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
        pretrained_rope_scale: tuple[float, float, float] | None = None,
        pretrained_lora_alpha: float | None = None,
        lora: LoRA | None = None,
        cuda_graphs: bool = False,
        extra_inputs: list[str] | None = None,
        val_noise_levels: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(net is not None or pretrained, "The model needs `net` or `pretrained` (--model.pretrained PATH_OR_ID).")
        require((val_noise_levels or 0) >= 0, f"model.val_noise_levels is {val_noise_levels}; use 1 or more, or null.")
        self.val_noise_levels = val_noise_levels
        self.objective = objective or RectifiedFlow()
        self.tokenizer = tokenizer or PixelTokenizer()
        self.text_encoder = text_encoder
        self.conditioning = conditioning or Conditioning()
        self.pretrained = pretrained and str(pretrained)
        self.pretrained_ema = pretrained_ema
        self.pretrained_rope_scale = pretrained_rope_scale
        self.pretrained_lora_alpha = pretrained_lora_alpha
        self.lora = lora
        self.cuda_graphs = cuda_graphs
        self.extra_inputs = [extra_inputs] if isinstance(extra_inputs, str) else list(extra_inputs or ())
        for encoder in (self.tokenizer, text_encoder):
            if isinstance(encoder, PretrainedEncoder) and encoder.source is None:
                encoder.source = self.pretrained
        self.net = network_of(str(pretrained), pretrained_ema) if net is None else net
        if lora is not None:
            lora.attach(self.net, self._network.added_weights() if pretrained else self._network.new_weights)

    def _predict_as(self, prediction: str) -> None:
        if prediction == getattr(self.objective, "prediction", "velocity"):
            return
        if isinstance(self.objective, RectifiedFlow):
            self.objective = copy.copy(self.objective)  # it may be another module's too
            self.objective.prediction = prediction  # type: ignore[assignment]
            log.info(f"These weights predict the {prediction}, so objective.prediction is set to that.")
        else:
            log.warning(
                f"these weights predict the {prediction}. Under {type(self.objective).__name__} they must relearn."
            )

    def init_args(self) -> dict[str, Any]:
        own = {"objective": self.objective, "conditioning": self.conditioning, "cuda_graphs": self.cuda_graphs}
        return {**super().init_args(), **own}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | Mapping[str, Tensor]:
        net, trainer = self._network, internals.attached_trainer(self)
        with self._fast_path.lending(net, trainer), net.taking(self._training_shortcuts()):
            return self.loss(batch)

    def _training_shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Noise the batch's latents, and score the network's prediction. All randomness is the samples' own."""
        inputs = self.model_inputs(batch)
        size, problem = len(inputs.latents), partial(self._problem, inputs)
        if levels := batch.get(LEVEL_COUNT, None if self.training else self.val_noise_levels):
            return at_fixed_levels(batch, size, levels, self._objective_for(inputs.latents), problem, self._scores)
        return self._scores(batch, *problem(self._seeds(batch, size)))

    def _objective_for(self, latents: Tensor) -> Objective:
        return self.objective.at_size(*self._pixel_size(latents.shape[2:])[1:])

    def _problem(self, inputs: ModelInputs, seeds: Sequence[int]) -> tuple[Any, ...]:
        """The arguments of `Objective.losses`."""
        latents, text, given_BT, weights_BT, extra = inputs
        B, _, T = latents.shape[:3]
        sizes = [DRAWS, CONDITION_DRAWS, latents[0].numel()]
        normals = self._normals(seeds, sum(sizes)).to(latents.dtype)
        for_level, for_conditions, noise = normals.split(sizes, dim=1)
        if given_BT is None:
            given_BT = self.conditioning.given_frames(for_conditions, T)
        if self.training:
            text = torch.where(self.conditioning.keeps_text(for_conditions)[:, None, None], text, self._no_text(text))
        sigma_BT = self._objective_for(latents).noise_levels(for_level, T)[:, None].expand(B, T)
        weights = () if weights_BT is None else (weights_BT,)  # an objective's own `losses` may take none
        net = bind(self._denoiser(), text, given_BT, extra)
        return net, latents, self._shaped_noise(noise, latents), sigma_BT, given_BT, *weights

    def _scores(self, batch: Batch, *arguments: Any) -> dict[str, Any]:
        return self.objective.losses(*arguments)
