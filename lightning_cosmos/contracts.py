"""What modules, data and callbacks agree on: batch keys, step outputs, seeds, and what each may ask of another."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.errors import InputError

VIDEO = "video"  # (B, C, T, H, W): uint8 pixels, or latents if floating
IMAGES = "images"  # (B, C, H, W), likewise
CAPTION = "ai_caption"
TEXT_EMBEDDINGS = "t5_text_embeddings"
PADDING_MASK = "padding_mask"
FPS = "fps"
NUM_CONDITIONAL_FRAMES = "num_conditional_frames"
CONDITION_MASK = "condition_mask"  # (B, latent frames), true where the frame is given
SAMPLE_SEED = "sample_seed"  # one int a sample, the source of all its randomness
SAMPLE_PATH = "sample_path"
SAMPLE_BUCKET = "sample_bucket"  # a name for each sample, all the same; the loss is also recorded under it
REPLACED = "replaced_samples"  # (path, reason) of each file that failed, and gave way to another
IS_FILLER = "is_filler"  # a repeated batch that only keeps a rank in step with the others

Batch = Mapping[str, Any]
ModalityFn = Callable[[Any], str | None]
BatchSizeFn = Callable[[Any], int]


class Mean(NamedTuple):
    """A value in a step's output that speaks of only some of the batch's samples, or of none."""

    value: Tensor | float
    samples: Tensor | float


@runtime_checkable
class HasClipSize(Protocol):
    clip_size: tuple[int, ...] | None  # of a data module: frames, height and width in pixels, if it knows them


@runtime_checkable
class LimitsSizes(Protocol):
    def valid_sizes(self) -> tuple[range, range, range]: ...  # of a module: frames, heights and widths in pixels

    def check_size(self, frames: int, height: int, width: int) -> None: ...


@runtime_checkable
class HasPreviewBatch(Protocol):
    def preview_batch(self, count: int) -> Batch: ...


@runtime_checkable
class HasPreviewBatches(Protocol):
    def preview_batches(self, count: int) -> Sequence[Batch]: ...  # of several sizes, with so many samples in all


@runtime_checkable
class Generates(Protocol):
    def generate_like(self, batch: Batch, *, prompts: Sequence[str] | None, count: int, **options: Any) -> Tensor: ...


@runtime_checkable
class SamplesInSteps(Protocol):
    def before_each_call(self, function: Callable[[], None]) -> AbstractContextManager: ...


def data_rank(trainer: Any) -> tuple[int, int]:
    """Which share of the data this process reads, and of how many. A strategy may give several ranks the same."""
    shares = trainer and trainer.distributed_sampler_kwargs
    return (shares["rank"], shares["num_replicas"]) if shares else (0, 1)


def counts_samples(trainer: Any) -> bool:
    """True on one of the neighbouring ranks that read the same share."""
    return trainer.world_size == 1 or trainer.global_rank % (trainer.world_size // data_rank(trainer)[1]) == 0


def pad_text(text_LE: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros. A network finds a text's length by those zeros."""
    return text_LE if len(text_LE) == length else F.pad(text_LE, (0, 0, 0, length - len(text_LE)))


def batch_modality(batch: Any, module: object = None, modality_fn: ModalityFn | None = None) -> str | None:
    """The batch's modality ("image" or "video"), or None if it has none."""
    if modality_fn is not None:
        modality = modality_fn(batch)
        if modality not in ("image", "video", None):
            raise InputError(f"modality_fn returned {modality!r}; it must return 'image', 'video' or None.")
        return modality
    # Looked up on the class first: a miss on an nn.Module instance is slow, and this runs every step.
    if hasattr(type(module), "is_image_batch") or "is_image_batch" in getattr(module, "__dict__", ()):
        return "image" if module.is_image_batch(batch) else "video"  # type: ignore[attr-defined]
    if isinstance(batch, Mapping) and (IMAGES in batch) != (VIDEO in batch):
        return "image" if IMAGES in batch else "video"
    return None


def batch_size(batch: Any) -> int:
    """The length of the batch's pixels, else of the first array or list of strings in it, else 1."""
    if isinstance(batch, Mapping):
        if batch.get(IS_FILLER) is True:
            return 0
        batch = batch.get(VIDEO, batch.get(IMAGES, batch))
    size = _leading_size(batch)
    return 1 if size is None else size


def _leading_size(value: Any) -> int | None:
    if hasattr(value, "shape"):
        return value.shape[0] if len(value.shape) else None
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, str) for item in value):
            return len(value)
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return None
    return next((size for item in value if (size := _leading_size(item)) is not None), None)


def step_loss(outputs: Any) -> Tensor | float | None:
    """The loss in what a training or validation step returned."""
    value = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return value if isinstance(value, Tensor | float | int) else None


def trained_on(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the data module recorded, if anything. Lightning files it under the name of its class."""
    return next((state for state in checkpoint.values() if isinstance(state, Mapping) and "clip_size" in state), {})


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on nothing but `parts`, on every machine and release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def iteration_name(iteration: int) -> str:
    return f"iter_{iteration:09d}"
