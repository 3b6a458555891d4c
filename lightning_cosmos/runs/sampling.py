"""From a run and the user's files to a video file."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.text_rows import with_rows
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.media.writing import OUTPUT_MARK, SUFFIXES, encode_media
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.runs.loading import module_from, usable_device


def sample_run(
    run: storage.Location,
    out: storage.Location | None = None,
    *,
    prompt: str = "",
    negative_prompt: str | None = None,
    embedding: str | None = None,
    negative_embedding: str | None = None,
    image: str | None = None,
    video: str | None = None,
    given_frames: int | None = None,
    extra_inputs: str | None = None,
    fps: float | None = None,
    device: str | None = None,
    ema: bool = True,
    pretrained: storage.Location | None = None,
    **options: Any,
) -> storage.Location:
    """`cosmos sample`, with the same options: read the files, call `generate`, and save. Returns the file's name."""
    suffix = os.path.splitext(out)[1].lower() if out else None
    require(suffix in (None, *SUFFIXES), f"--out must end in {', '.join(SUFFIXES)}, not {suffix or 'nothing'}.")
    require(fps is None or 0.01 <= fps <= 1000, f"--fps is {fps}; use 0.01 to 1000.")
    require(given_frames is None or image or video, "--given_frames needs a --video to take them from.")
    place = usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    checkpoint = open_weights(run)
    data, module = contracts.trained_on(checkpoint), module_from(checkpoint, ema, pretrained)
    module.round_for_sampling(place, options.get("dtype"))
    module.to(place)
    if suffix == ".png" and not (image or video):
        options.setdefault("num_frames", 1)
    size = module.sample_size(*map(options.get, ("num_frames", "height", "width")))
    one_frame = "--num_frames is 1" if "num_frames" in options else "this run trained on images only"
    if size[0] == 1 and suffix == ".mp4":
        log.warning(f"{one_frame}, so {out} will have one frame. End --out in .png for a picture.")
    if source := image or video:
        require(size[0] > 1, f"No frame can follow {source}: {one_frame}. Leave it out, or ask for more --num_frames.")
        options["given"] = _last_frames(source, bool(image), given_frames, size, module.tokenizer.temporal)
    elif size[0] > 1 and module.conditioning.needs_frames:
        log.warning("this run always trained with given frames, so expect a poor clip without --image or --video.")
    if extra_inputs:
        with _naming(extra_inputs):
            options["extra_inputs"] = safetensors.torch.load(storage.read_bytes(extra_inputs))
    length = data.get("text_length", 512)
    text = _text(module, prompt, embedding, length)
    negative = _text(module, negative_prompt, negative_embedding, length)
    options = module.sampling_options() | options
    if negative is None and options["guidance"] != 0:
        negative = module.negative_embedding()
    if module.text_encoder is not None:
        module.text_encoder.unload()  # T5-11B would take 10 GB from the sampler and the decoder
    clips = module.generate(text, negative_prompt=negative, **options)
    suffix = suffix or (".png" if size[0] == 1 else ".mp4")
    out = out or next(name for n in itertools.count() if not os.path.exists(name := f"sample-{n}{suffix}"))
    frames = clips[0].permute(1, 2, 3, 0).cpu().numpy()
    storage.write_bytes(out, encode_media(frames, suffix, fps or data.get("fps") or 16, OUTPUT_MARK))
    return out


def _last_frames(source: str, only_one: bool, count: int | None, size: tuple[int, ...], temporal: int) -> Tensor:
    require(storage.exists(source), f"There is no file {source}.")
    with _naming(source):
        available = 1 if only_one else probe(source).frames
        most = min(available, size[0] - 1)
        count = (1 + temporal if most > temporal else 1) if count is None else count
        require(count in range(1, count + 1, temporal), f"--given_frames is {count}; use 1, {1 + temporal}, and so on.")
        require(count <= available, f"It has {available} frame(s), and --given_frames is {count}. Lower that.")
        require(count < size[0], f"{count} given frames leave none to generate. Raise --num_frames above {count}.")
        frames = read_frames(source, range(available - count, available), (size[1], size[2]))
    return torch.from_numpy(frames.copy()).permute(3, 0, 1, 2)[None]


def _text(module: DiffusionModule, caption: str | None, embedding_file: str | None, length: int) -> Any:
    if embedding_file is None:
        require(caption is None or module.text_encoder, "This run has no text encoder. Give the text in --embedding.")
        return None if caption is None else module.embed(caption)
    with _naming(embedding_file):
        return with_rows(torch.tensor(read_embedding(embedding_file)), length)[None]


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except (InputError, safetensors.SafetensorError) as error:
        raise InputError(f"{file}: {error}") from error
