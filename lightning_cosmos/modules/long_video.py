"""A video longer than one call of `generate`: each chunk continues the last frames of the one before."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from lightning_cosmos.errors import require
from lightning_cosmos.modules.generation import Generation
from lightning_cosmos.modules.inputs import refuse_dicts


def generate_chunks(
    module: Generation,
    prompts: str | Tensor | Sequence[str | Tensor],
    frames: int | None = None,
    *,
    overlap: int = 1,
    seed: int = 0,
    given: Tensor | None = None,
    **options: Any,
) -> Iterator[Tensor]:
    """Yield the new uint8 frames (B, 3, T, H, W) of each chunk of a long video. It keeps only the overlap.

    Args:
        module: A `DiffusionModule`.
        prompts: A caption or its embedding, or one for each chunk. The last holds for any further chunks.
        frames: Of the whole video, the given ones included. By default as many chunks as prompts.
        overlap: The frames that a chunk takes over from the one before: 1 + 4k with the Wan VAE.
        seed: Of the first chunk. Each later one takes the next number.
        given: uint8 frames (B or 1, 3, n, H, W) that the first chunk starts with.
        options: For `generate`. `num_frames` is the length of a chunk.

    Example::

        video = torch.cat(list(generate_chunks(module, ["it rises", "it falls"], guidance=None)), dim=2)
    """
    refuse_dicts(prompts)
    texts = [prompts] if isinstance(prompts, str | Tensor) else prompts
    length = module.sample_size(*map(options.get, ("num_frames", "height", "width")))[0]
    count = chunk_count(len(texts), frames, length, overlap, module.tokenizer.temporal)
    start = 0 if given is None else given.shape[2]
    require(frames is None or frames > start, f"{start} given frames leave none to generate. Raise --frames.")
    for index in range(count):
        clip = module.generate(texts[min(index, len(texts) - 1)], given=given, seed=seed + index, **options)
        # As pixels: the first latent frame stands for one frame, and the others for several.
        given = clip[:, :, -overlap:].clone()
        end = None if frames is None else frames - index * (length - overlap)
        yield clip[:, :, overlap if index else 0 : end]
        del clip


def chunk_count(prompts: int, frames: int | None, length: int, overlap: int, temporal: int) -> int:
    """For a video of `frames` from chunks of `length`. It refuses what cannot be made."""
    require(prompts, "There are no prompts. Give one or more; they may be empty.")
    require(frames is None or frames >= 1, f"--frames is {frames}; use 1 or more.")
    require(overlap in range(1, overlap + 1, temporal), f"--overlap is {overlap}; use 1, {1 + temporal}, and so on.")
    if prompts == 1 and (frames or length) <= length:
        return 1
    remedy = "Raise --num_frames, or with an image model leave --frames and --then out."
    require(length > 1, f"A chunk of one frame cannot go on. {remedy}")
    require(
        overlap < length,
        f"A chunk has {length} frame(s), so none is new after an overlap of {overlap}. Raise --num_frames.",
    )
    count = prompts if frames is None else 1 + max(0, -((length - frames) // (length - overlap)))
    require(
        prompts <= count,
        f"{frames} frames are {count} chunk(s) of {length}, and there are {prompts} prompts for them. Leave --frames "
        f"out, or raise it to {length + (prompts - 1) * (length - overlap)}.",
    )
    return count
