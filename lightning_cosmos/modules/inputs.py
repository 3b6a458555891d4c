"""From a batch to what the training step and the sampler work on."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cosmos import contracts, internals
from lightning_cosmos.contracts import Batch, derive_seed
from lightning_cosmos.data.text_rows import check_rows
from lightning_cosmos.diffusion.conditioning import first_frames
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.modules.start_weights import StartWeights
from lightning_cosmos.networks import TextEncoder, Tokenizer
from lightning_cosmos.networks.encoders.base import PretrainedEncoder
from lightning_cosmos.networks.encoders.text import ClipFormat
from lightning_cosmos.parallel.context import splitting_group

_USUAL_FPS = 16.0


class ModelInputs(NamedTuple):
    """A batch as the model sees it.

    Args:
        latents: The clean latents, (B, C, T, H, W).
        text: Its embeddings, (B, tokens, width).
        given: True for the frames that are shown clean, (B, T). In training, None leaves it to `conditioning`.
        weights: Of each frame's loss, (B, T). None weighs all alike.
        extra: Keyword arguments for the network, each a tensor with a row for each sample.
    """

    latents: Tensor
    text: Tensor
    given: Tensor | None = None
    weights: Tensor | None = None
    extra: Mapping[str, Any] = {}


def refuse_dicts(prompts: Any) -> None:
    """A JSON caption that is still a dict would pass for a list of its keys."""
    are_dicts = isinstance(prompts, Mapping) or (
        isinstance(prompts, list | tuple) and any(isinstance(each, Mapping) for each in prompts)
    )
    require(not are_dicts, "A prompt is a dict. Give a JSON caption as a string: json.dumps(caption).")


class BatchInputs(StartWeights):
    tokenizer: Tokenizer
    text_encoder: TextEncoder | None
    extra_inputs: list[str]
    clip_size: tuple[int, ...] | None = None  # frames, height and width in training, if known
    clip_fps: float | None = None  # likewise
    _text_rows: int | None = None  # of the last batch that was encoded

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, contracts.HasClipSize) and (size := data.clip_size):
            self.check_size(*size)
            self.clip_size, self.clip_fps = size, getattr(data, "clip_fps", None)

    def valid_sizes(self) -> tuple[range, range, range]:
        """The frames, heights and widths in pixels that the tokenizer and the network can take."""
        patch, largest = self._network.size_limits()
        temporal, spatial = self.tokenizer.temporal, self.tokenizer.spatial
        heights, widths = (range(patch[i] * spatial, largest[i] * spatial + 1, patch[i] * spatial) for i in (1, 2))
        return range(1, 2 + (largest[0] - 1) * temporal, temporal), heights, widths

    def check_size(self, frames: int, height: int, width: int) -> None:
        """Refuse a size in pixels that the tokenizer or the network cannot take, naming the nearest that they can."""
        valid, faults = self.valid_sizes(), []
        for name, value, choices in zip(("num_frames", "height", "width"), (frames, height, width), valid, strict=True):
            if value not in choices:
                below = (value - choices.start) // choices.step
                nearest = sorted({choices[min(max(index, 0), len(choices) - 1)] for index in (below, below + 1)})
                faults.append(f"{name} {value} (nearest: {' or '.join(map(str, nearest))})")
        require(not faults, f"This model cannot take {', '.join(faults)}.")

    def model_inputs(self, batch: Batch) -> ModelInputs:
        """Encode a batch. Override it to mask or weigh frames, or to compute extra inputs."""
        latents, given = self._encode(self._clips(batch)), batch.get(contracts.CONDITION_MASK)
        text, extra = self.conditions(batch, len(latents))
        if given is None and (count := batch.get(contracts.NUM_CONDITIONAL_FRAMES)) is not None:
            given = first_frames(torch.as_tensor(count).to(self.device).expand(len(latents)), latents.shape[2])
        return ModelInputs(latents, text, None if given is None else given.bool(), extra=extra)

    def conditions(self, batch: Batch, count: int) -> tuple[Tensor, dict[str, Any]]:
        """The text embeddings and the extra inputs of a batch of so many samples."""
        text = batch.get(contracts.TEXT_EMBEDDINGS)
        if text is None:
            captions = batch.get(contracts.CAPTION) or [""] * count
            text = self.embed(self.worded(captions, self._clip_formats(batch, len(captions))))
            self._text_rows = text.shape[1]
        else:
            text = check_rows(text)
        extra = {name: batch[name] for name in (contracts.PADDING_MASK, *self.extra_inputs) if name in batch}
        if self._network.reads_fps:
            extra[contracts.FPS] = self._rates(batch).to(self.device, non_blocking=True).expand(count)
        self._check_extra(extra, "The batch")
        return text, extra

    def sample_fps(self, fps: float | None = None) -> float:
        """This frame rate, or for None that of the training clips."""
        return fps or self.clip_fps or _USUAL_FPS

    def worded(self, captions: Any, clips: Sequence[ClipFormat], negative: bool = False) -> Any:
        """What the text encoder takes for captions of such clips: one for each, or one for all. Embeddings pass."""
        if isinstance(captions, Tensor) or not clips or not self._words_captions():
            return captions
        refuse_dicts(captions)
        texts = [captions] if isinstance(captions, str) else captions
        return [self.text_encoder.worded(*pair, negative) for pair in zip(texts, itertools.cycle(clips))]  # type: ignore[union-attr]

    def _words_captions(self) -> bool:
        return getattr(self.text_encoder, "follows_clips", False)

    def _clip_formats(self, batch: Batch, count: int, latent_size: Sequence[int] = ()) -> list[ClipFormat]:
        """Of its first samples. There are none if the text encoder has no use for them, as this waits for the GPU."""
        if not self._words_captions():
            return []
        size = self._pixel_size(latent_size or self._latent_size(batch))
        return [(*size, fps) for fps in self._rates(batch)[:count].tolist()]

    def _rates(self, batch: Batch) -> Tensor:
        """Pictures have none, and get the usual one."""
        rates = torch.as_tensor(batch.get(contracts.FPS, 0.0), dtype=torch.float32).reshape(-1)
        return torch.where(rates > 0, rates, self.sample_fps())

    def _pixel_size(self, latent_size: Sequence[int]) -> tuple[int, int, int]:
        (frames, height, width), scale = latent_size, self.tokenizer.spatial
        return 1 + (frames - 1) * self.tokenizer.temporal, height * scale, width * scale

    def is_image_batch(self, batch: Batch) -> bool:
        has_one = isinstance(batch, Mapping) and (contracts.IMAGES in batch) != (contracts.VIDEO in batch)
        require(has_one, "A batch must be a dict with just one of `video` (B, C, T, H, W) and `images` (B, C, H, W).")
        return contracts.IMAGES in batch

    def embed(self, captions: str | Sequence[str] | Tensor) -> Tensor:
        """(B, tokens, width) on the module's device. Embeddings pass through."""
        if isinstance(captions, Tensor):
            return check_rows(captions).to(self.device)
        if self.text_encoder is None:
            raise InputError("There is no text encoder and no text embedding. Set `text_encoder`, or give embeddings.")
        return self.text_encoder.encode([captions] if isinstance(captions, str) else captions, self.device)

    def tokens_per_batch(self, batch: Batch) -> int:
        return len(self._clips(batch)) * self._network.tokens(self._latent_size(batch))

    def flops_per_batch(self, batch: Batch) -> float:
        text = batch.get(contracts.TEXT_EMBEDDINGS)
        encoded = self._text_rows or (self.text_encoder.max_length if self.text_encoder else 0)
        text_tokens = encoded if text is None else text.shape[1]
        return len(self._clips(batch)) * self._network.training_flops(self._latent_size(batch), text_tokens)

    def init_args(self) -> dict[str, Any]:
        encoders = {"tokenizer": self.tokenizer, "text_encoder": self.text_encoder}.items()
        own = {name: part.portable() if isinstance(part, PretrainedEncoder) else part for name, part in encoders}
        return {**super().init_args(), **own, "extra_inputs": self.extra_inputs or None}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.clip_size = self.clip_size or tuple(contracts.trained_on(checkpoint).get("clip_size", ())) or None
        self.clip_fps = self.clip_fps or contracts.trained_on(checkpoint).get("fps")

    def _check_extra(self, extra: Mapping[str, Any], holder: str) -> None:
        for name in self.extra_inputs:
            require(name in extra, f"{holder} lacks {name}, which is one of the model's extra inputs. Add it.")

    def _clips(self, batch: Batch) -> Tensor:
        return batch[contracts.IMAGES].unsqueeze(2) if self.is_image_batch(batch) else batch[contracts.VIDEO]

    def _latent_size(self, batch: Batch) -> tuple[int, ...]:
        clips = self._clips(batch)
        return self.tokenizer.latent_size(*clips.shape[2:]) if clips.dtype == torch.uint8 else tuple(clips.shape[2:])

    def _encode(self, clips: Tensor) -> Tensor:
        if clips.dtype != torch.uint8:
            return clips.to(torch.promote_types(clips.dtype, torch.float32))
        self.check_size(*clips.shape[2:])
        if self.training:
            self._fast_path.note_encoding(getattr(self.tokenizer, "memory_gib", 0) * 2**30)
        return self.tokenizer.encode(clips)

    def _no_text(self, text: Tensor) -> Tensor:
        return (self.text_encoder or TextEncoder()).no_text(text).to(text)

    def _seeds(self, batch: Batch, count: int) -> Sequence[int]:
        if contracts.SAMPLE_SEED in batch:
            return batch[contracts.SAMPLE_SEED]
        place = ("train", self.global_step) if self.training else ("validate",)  # someone else's loader
        trainer = internals.attached_trainer(self)
        number = internals.micro_batch(trainer) if trainer and trainer.training else 0
        if trainer and (trainer.evaluating or trainer.sanity_checking):
            number = internals.evaluation_batch(trainer)
        (rank, _), seed = contracts.data_rank(trainer), splitting_group().first(torch.initial_seed())
        return [derive_seed(seed, *place, number, rank, i) for i in range(count)]

    def _normals(self, seeds: Sequence[int], count: int) -> Tensor:
        """A row of standard normal numbers for each seed, whatever else is in the batch."""
        generator = torch.Generator(self.device)
        options: dict[str, Any] = {"device": self.device, "dtype": torch.float32}
        return torch.stack([torch.randn(count, generator=generator.manual_seed(int(s)), **options) for s in seeds])

    def _shaped_noise(self, normals: Tensor, latents: Tensor) -> Tensor:
        return normals.reshape(latents.shape)
