"""The one sampling path: from prompts, from a batch, or from any mask of given frames."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.contracts import FPS, Batch, derive_seed
from lightning_cosmos.diffusion import Conditioning
from lightning_cosmos.errors import require
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.modules.negative_prompt import NegativePrompt


class Generation(NegativePrompt):
    conditioning: Conditioning

    def sample_size(self, frames: int | None, height: int | None, width: int | None) -> tuple[int, int, int]:
        """These, with the training size, or else the released model's, for those that are None."""
        usual = self.clip_size or self.release_size() or (None,) * 3
        known = zip((frames, height, width), usual[:3], strict=True)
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
        fps: float | None = None,
        given: Tensor | None = None,
        negative_prompt: str | Tensor | None = None,
        steps: int | None = 35,
        guidance: float | None = 0.0,
        seed: int = 0,
        extra_inputs: Mapping[str, Any] | None = None,
        dtype: Precision | None = None,
        compile: bool | None = None,
        progress: bool = True,
    ) -> Tensor:
        """Generate uint8 clips (B, 3, T, H, W), by default of the size that it trained on.

        Args:
            prompts: Captions, or their embeddings (B, tokens, width).
            num_frames: Frames of each clip, the given ones included; 1 gives images.
            height: In pixels.
            width: In pixels.
            fps: The frame rate, for a model that follows one, as Cosmos 3 does. By default that of the training clips.
            given: uint8 frames (B or 1, 3, n, H, W) that the clips start with.
            negative_prompt: What guidance steers away from. By default the model's own, or else no text.
            steps: Sampler steps. None is the model's own.
            guidance: Classifier-free guidance; 0 is none. None is the model's own.
            seed: Clip i has the same noise for the same seed.
            extra_inputs: Keyword arguments for the network, each an array with B rows or one.
            dtype: The network's precision. By default that of an enclosing autocast, else bfloat16 on a GPU.
            compile: Compile the network's blocks. By default only for a call that is long enough to repay it.
            progress: Show a progress bar, in a terminal or a notebook.
        """
        if self._placed_by is None:
            self.configure_model()
        self._fast_path.drop()
        num_frames, height, width = self.sample_size(num_frames, height, width)
        require(isinstance(prompts, str) or len(prompts), "There are no prompts. Give one or more; they may be empty.")
        self._check_extra(extra_inputs or {}, "`extra_inputs` (--extra_inputs FILE)")
        require(fps is None or 0 < fps < float("inf"), f"fps is {fps}; use a positive number.")
        clips = [(num_frames, height, width, fps := self.sample_fps(fps))]
        text, size = self.embed(self.worded(prompts, clips)), self.tokenizer.latent_size(num_frames, height, width)
        latents = text.new_zeros(len(text), self.tokenizer.channels, *size, dtype=torch.float32)
        given_BT = text.new_zeros(len(text), size[0], dtype=torch.bool)
        if given is not None:
            given = torch.as_tensor(given)
            require(
                given.dtype == torch.uint8 and given.shape[3:] == (height, width) and given.shape[2] < num_frames,
                f"`given` is {given.dtype} {tuple(given.shape)}; use uint8 (B, 3, < {num_frames}, {height}, {width}).",
            )
            start = self._encode(given.to(self.device))
            latents[:, :, : start.shape[2]], given_BT[:, : start.shape[2]] = start, True
        extra_inputs = {**({FPS: [float(fps)]} if self._network.reads_fps else {}), **(extra_inputs or {})}
        extra = {name: _rows(name, value, text) for name, value in extra_inputs.items()}
        negative = None if negative_prompt is None else self.embed(self.worded(negative_prompt, clips, negative=True))
        with self.inference(dtype, compile, progress):
            inputs = ModelInputs(latents, text, given_BT, extra=extra)
            return self.tokenizer.decode(self.generate_latents(inputs, steps, guidance, seed, negative))

    @torch.no_grad()
    def generate_like(self, batch: Batch, *, prompts: Sequence[str] | None, count: int, **options: Any) -> Tensor:
        """Generate clips of a batch's size, for `prompts` or its first captions, from its first frames if need be."""
        latents, text, given_BT, _, extra = self.model_inputs(batch)
        clips = self._clip_formats(batch, len(latents))
        text = self.embed(self.worded(prompts, clips)) if prompts else text[:count]
        rows, frames = torch.arange(len(text)) % len(latents), latents.shape[2]
        if given_BT is None:
            first = self.conditioning.needs_frames and frames > 1
            given_BT = (torch.arange(frames, device=self.device) < first).expand(len(latents), -1)
        extra = {name: value[rows] if isinstance(value, Tensor) else value for name, value in extra.items()}
        inputs = ModelInputs(latents[rows], text, given_BT[rows], extra=extra)
        guidance = options.get("guidance", 0)
        if (self._own_guidance(frames) if guidance is None else guidance) and options.get("negative") is None:
            options["negative"] = self._or_no_text(self._negative_for(batch, bool(prompts), clips), text)
        return self.tokenizer.decode(self.generate_latents(inputs, **options))

    @torch.no_grad()
    def generate_latents(
        self,
        inputs: ModelInputs,
        steps: int | None = 35,
        guidance: float | None = 0.0,
        seed: int | Sequence[int] = 0,
        negative: Any = None,
    ) -> Tensor:
        """Keep any given frames of `inputs.latents` and generate the others. `negative` is a text embedding.

        With a seed for each sample, each gets the noise that it would get alone. None stands for the model's own
        `steps`, `guidance` or `negative`.
        """
        own_steps, own_guidance = self._own_steps(inputs.latents.shape[2]), self._own_guidance(inputs.latents.shape[2])
        steps, guidance = own_steps if steps is None else steps, own_guidance if guidance is None else guidance
        require(steps >= 1, f"steps is {steps}; use 1 or more.")
        latents, text, given_BT, _, extra = inputs
        given_BT = torch.zeros_like(latents[:, 0, :, 0, 0], dtype=torch.bool) if given_BT is None else given_BT
        if negative is None and guidance:
            negative = self._or_no_text(self.negative_embedding(self._clip_formats(extra, 1, latents.shape[2:])), text)
        negative = text if negative is None else negative
        text, negative = self._same_width(text, negative.expand(len(text), -1, -1))
        places = [(each, 0) for each in seed] if isinstance(seed, Sequence) else [(seed, i) for i in range(len(text))]
        noise = self._normals([derive_seed("sample", *place) for place in places], latents[0].numel())
        with self._sampler_net(ModelInputs(latents, text, given_BT, extra=extra), negative, guidance, steps) as net:
            return self.objective.sample(net, self._shaped_noise(noise, latents), latents, given_BT, steps)

    def _or_no_text(self, negative: Tensor | None, text: Tensor) -> Tensor:
        return self._no_text(text).expand_as(text) if negative is None else negative.to(text)

    def _no_text(self, text: Tensor) -> Tensor:
        is_unused = self.training and torch.is_grad_enabled() and not self.conditioning.text_dropout
        return text.new_zeros(()) if is_unused else super()._no_text(text)  # an encoder may have to load for it


def _rows(name: str, value: Any, text: Tensor) -> Tensor:
    rows = torch.as_tensor(value, device=text.device)
    require(rows.shape[:1] in ((1,), (len(text),)), f"{name} is {tuple(rows.shape)}; give it a row for each prompt.")
    return (rows.float() if rows.dtype == torch.float64 else rows).expand(len(text), *rows.shape[1:])
