import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks.checkpointer import Checkpointer
from lightning_cosmos.callbacks.every_n import callbacks_of
from lightning_cosmos.callbacks.long_task import LongTask
from lightning_cosmos.callbacks.power_ema import averaged_weights
from lightning_cosmos.callbacks.timing import paused
from lightning_cosmos.callbacks.watchdog import feed_watchdogs
from lightning_cosmos.errors import UnavailableEncoder, log, require
from lightning_cosmos.media.writing import encode_media
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.context import context_of
from lightning_cosmos.storage import uploads

_MIN_TILE_PIXELS = 96  # tiny samples are enlarged to be seen


class GifTask(LongTask):
    """Shows the model at work in a GIF, every so many steps and at `max_steps`."""

    def is_due(self, trainer: Trainer, iteration: int) -> bool:
        return super().is_due(trainer, iteration) or (bool(self.every_n) and iteration == trainer.max_steps)

    def _log_gif(self, trainer: Trainer, key: str, gif: bytes, iteration: int) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_video(key, [io.BytesIO(gif)], iteration, format=["gif"])


class SamplePreview(GifTask):
    """Write a grid of samples to `samples/iter_N.gif`, and to W&B, with the EMA weights if there are any.

    A `DiffusionModule` samples from the same noise each time, for `prompts` or else for validation captions. Other
    models need `sample_fn`.

    Args:
        every_n: Optimizer steps between previews; there is also one at `max_steps`. 0 for none.
        prompts: Captions to generate.
        num_samples: How many to generate, if there are no prompts.
        steps: Sampler steps. None is the model's own.
        guidance: Guidance strength; 0 is none. None is the model's own, as in `cosmos sample`.
        seed: Seed of the noise.
        fps: Playback rate.
        save_dir: A path or URL. By default the trainer's `default_root_dir`.
        sample_fn: Takes the module and returns uint8 clips (B, C, T, H, W) or images (B, C, H, W).
        on_start: Also draw before the first step of a new run, to show the model that it starts from.
    """

    def __init__(
        self,
        every_n: int = 1000,
        *,
        prompts: Sequence[str] | None = None,
        num_samples: int = 4,
        steps: int | None = 35,
        guidance: float | None = 0.0,
        seed: int = 0,
        fps: float = 8.0,
        save_dir: str | None = None,
        sample_fn: Callable[[Any], Tensor] | None = None,
        on_start: bool = False,
    ) -> None:
        super().__init__(every_n)
        are_positive = min(num_samples, 1 if steps is None else steps, fps) > 0
        require(are_positive, "SamplePreview: num_samples, steps and fps must be positive.")
        self.prompts = [prompts] if isinstance(prompts, str) else list(prompts or [])
        self.num_samples = num_samples
        self.options = {"steps": steps, "guidance": guidance, "seed": seed}
        self.fps = fps
        self.save_dir = save_dir
        self.sample_fn = sample_fn
        self.on_start = on_start
        self._can_sample = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._can_sample = self.sample_fn is not None or isinstance(pl_module, contracts.Generates)
        if not self._can_sample and trainer.is_global_zero:
            log.warning(f"SamplePreview cannot draw from {type(pl_module).__name__}; give it a sample_fn.")
        elif self.sample_fn is None and self.options["guidance"] == 0 and self.every_n and trainer.is_global_zero:
            log.info("Previews use no guidance, unlike `cosmos sample`. For the same, set --preview.guidance null.")
        super().on_train_start(trainer, pl_module)
        if self.on_start and trainer.global_step == 0:
            self.every_n_impl(trainer, pl_module, None, None, 0)

    def _draw(self, trainer: Trainer, module: Any, batch: Any) -> tuple[Tensor, list[str]]:
        if self.sample_fn is not None:
            return self.sample_fn(module), []
        batches, data = [batch], trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, contracts.HasPreviewBatches) and not self.prompts:
            batches = [trainer.strategy.batch_to_device(each) for each in data.preview_batches(self.num_samples)]
        elif isinstance(data, contracts.HasPreviewBatch):
            batches = [trainer.strategy.batch_to_device(data.preview_batch(self.num_samples))]
        clips, captions = zip(*(self._draw_like(trainer, module, each) for each in batches), strict=True)
        return _on_one_canvas(clips) if len(clips) > 1 else clips[0], [text for some in captions for text in some]

    def _draw_like(self, trainer: Trainer, module: Any, batch: Any) -> tuple[Tensor, list[str]]:
        batch = context_of(trainer).first(batch, module.device)
        count = min(self.num_samples, contracts.batch_size(batch))

        def stop_if_asked(*_: Any) -> None:
            for saver in callbacks_of(trainer, Checkpointer)[-1:]:
                saver.stop_if_asked(trainer)

        with trainer.precision_plugin.forward_context(), context_of(trainer).splitting(), ExitStack() as hooks:
            # Sampling can take minutes, and all ranks make the same calls.
            if isinstance(module, contracts.SamplesInSteps):
                hooks.enter_context(module.before_each_call(stop_if_asked))
            else:
                for network in module.children():
                    hooks.enter_context(network.register_forward_pre_hook(stop_if_asked, prepend=True))
            clips = module.generate_like(batch, prompts=self.prompts or None, count=count, **self.options)
        return clips, self.prompts or list(batch.get(contracts.CAPTION, []))[:count]

    def run(self, trainer: Trainer, pl_module: LightningModule, batch: Any, iteration: int) -> None:
        needs_batch = self.sample_fn is None and not isinstance(trainer.datamodule, contracts.HasPreviewBatch)  # type: ignore[attr-defined]
        if not self._can_sample or (needs_batch and batch is None):
            return
        with evaluating(trainer, "preview"):  # every rank draws, because a sharded model needs them all
            try:
                clips, captions = self._draw(trainer, pl_module, batch)
            except UnavailableEncoder as error:  # training from a cache does not need it
                if self.prompts:  # other ranks may be sampling by now
                    raise
                if trainer.is_global_zero:
                    log.warning(f"there is no preview of iteration {iteration}. {error}")
                return
            if trainer.is_global_zero:
                self._publish(trainer, tile(clips), captions, iteration)

    def _publish(self, trainer: Trainer, grid_THWC: Tensor, captions: list[str], iteration: int) -> None:
        gif = encode_media(grid_THWC.numpy(), ".gif", self.fps)
        stem = storage.join(self.save_dir or trainer.default_root_dir, "samples", contracts.iteration_name(iteration))
        uploads.put(f"{stem}.gif", gif)
        if any(captions):
            uploads.put(f"{stem}.txt", "".join(f"{' '.join(caption.split())}\n" for caption in captions).encode())
        self._log_gif(trainer, "samples", gif, iteration)


@contextmanager
def evaluating(trainer: Trainer, name: str) -> Iterator[None]:
    """With the EMA weights, in eval mode and off the clock. Training then goes on as if nothing had happened."""
    with paused(trainer, name):
        modes = {module: module.training for module in trainer.lightning_module.modules()}
        trainer.lightning_module.eval()
        with torch.no_grad(), isolate_rng(), averaged_weights(trainer):
            yield
        sharding.reshard(trainer.lightning_module)
        for module, training in modes.items():
            module.training = training
        feed_watchdogs(trainer)


def _on_one_canvas(batches: Sequence[Tensor]) -> Tensor:
    """Clips (B, C, T, H, W) of several sizes as one batch: centred on grey, and held at their last frame."""
    frames, height, width = (max(clips.shape[axis] for clips in batches) for axis in (2, 3, 4))
    padded = []
    for clips in batches:
        rows, columns = height - clips.shape[3], width - clips.shape[4]
        margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        held = clips[:, :, torch.arange(frames).clamp(max=clips.shape[2] - 1)]
        padded.append(torch.nn.functional.pad(held, margins, value=128))
    return torch.cat(padded)


def tile(clips: Tensor) -> Tensor:
    """Lay clips out row by row, as frames (T, H, W, 3)."""
    require(
        clips.dtype == torch.uint8 and clips.ndim in (4, 5) and clips.shape[1] in (1, 3),
        f"Samples must be uint8 (B, C, T, H, W) or (B, C, H, W) with 1 or 3 channels, not {clips.dtype} "
        f"{tuple(clips.shape)}.",
    )
    clips = (clips if clips.ndim == 5 else clips.unsqueeze(2)).cpu().expand(-1, 3, -1, -1, -1)
    zoom = max(1, _MIN_TILE_PIXELS // max(clips.shape[-2:]))
    clips = clips.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2)
    columns = min(len(clips), max(4, math.isqrt(len(clips))))
    clips = torch.nn.functional.pad(clips, (1, 1, 1, 1, 0, 0, 0, 0, 0, -len(clips) % columns), value=128)
    rows = [torch.cat(list(row), dim=-1) for row in clips.split(columns)]
    return torch.cat(rows, dim=-2).permute(1, 2, 3, 0).contiguous()
