import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.cli.run_options import parser_for_weights, usable_device
from lightning_cosmos.errors import InputError, log, require


def _parser() -> argparse.ArgumentParser:
    parser = parser_for_weights("sample", "Draw a video or an image from text, an image or a video.")
    parser.add_argument("--prompt", default="", help="the caption")
    parser.add_argument("--embedding", help="a precomputed text embedding, in place of the prompt")
    parser.add_argument("--negative_embedding", help="likewise, in place of the negative prompt")
    parser.add_argument("--negative_prompt", help="what guidance steers away from; by default no text")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--image", help="start from this picture")
    start.add_argument("--video", help="continue from the last frames of this clip")
    parser.add_argument("--given_frames", type=int, help="how many of those; by default two latent frames' worth")
    parser.add_argument("--out", help="an .mp4, .gif or .png file; by default a new sample-N.mp4 here")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=35)
    parser.add_argument("--guidance", type=float, help="0 is none; by default 7 for latent models and 1 on pixels")
    for name in ("num_frames", "height", "width"):
        parser.add_argument(f"--{name}", type=int, help="by default as in training")
    parser.add_argument("--fps", type=float, help="playback rate; by default that of the training clips")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    return parser


def _given_frames(options: argparse.Namespace, size: list[int], temporal: int) -> Any:
    import torch

    from lightning_cosmos.media.frames import probe, read_frames

    if (source := options.image or options.video) is None:
        require(options.given_frames is None, "--given_frames needs a --video to take them from.")
        return None
    require(storage.exists(source), f"There is no file {source}.")
    with _naming(source):
        available = 1 if options.image else probe(source).frames
    most = min(available, size[0] - 1)
    count = (1 + temporal if most > temporal else 1) if options.given_frames is None else options.given_frames
    require(count in range(1, count + 1, temporal), f"--given_frames is {count}; use 1, {1 + temporal}, and so on.")
    require(count <= most, f"{count} given frame(s) need a longer --video, or more than {size[0]} --num_frames.")
    with _naming(source):
        frames = read_frames(source, range(available - count, available), (size[1], size[2]))
    return torch.from_numpy(frames.copy()).permute(3, 0, 1, 2)[None]


def _text(module: Any, caption: str | None, embedding_file: str | None, length: int) -> Any:
    import torch

    from lightning_cosmos.data.folders.embeddings import read_embedding

    if embedding_file is None:
        require(caption is None or module.text_encoder, "This run has no text encoder. Give the text in --embedding.")
        return None if caption is None else module.embed(caption)
    with _naming(embedding_file):
        text = torch.tensor(read_embedding(embedding_file))[:length]
    return torch.nn.functional.pad(text, (0, 0, 0, length - len(text)))[None]


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    out = options.out or next(name for n in range(1 << 30) if not os.path.exists(name := f"sample-{n}.mp4"))

    from lightning_cosmos.media.writing import SUFFIXES, save_clip

    suffix = os.path.splitext(out)[1].lower()
    require(suffix in SUFFIXES, f"--out must end in {', '.join(SUFFIXES)}, not {suffix or 'nothing'}.")
    require(options.fps is None or 0.01 <= options.fps <= 1000, f"--fps is {options.fps}; use 0.01 to 1000.")

    import torch

    from lightning_cosmos.checkpoints.io import open_weights
    from lightning_cosmos.contracts import trained_on
    from lightning_cosmos.runs.loading import module_from
    from lightning_cosmos.runs.wiring import quiet_libraries

    quiet_libraries()
    device = usable_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    checkpoint = open_weights(options.run)
    data = trained_on(checkpoint)
    module = module_from(checkpoint, ema=options.ema, pretrained=options.pretrained).to(device)
    size = list(module.sample_size(options.num_frames, options.height, options.width))
    given = _given_frames(options, size, module.tokenizer.temporal)
    if suffix == ".png" and options.num_frames is None and given is None:
        size[0] = 1
    if given is None and size[0] > 1 and module.conditioning.needs_frames:
        log.warning("this run always trained with given frames, so expect a poor clip without --image or --video.")
    length = data.get("text_length", 512)
    prompt = _text(module, options.prompt, options.embedding, length)
    negative = _text(module, options.negative_prompt, options.negative_embedding, length)
    if module.text_encoder is not None:
        module.text_encoder.unload()  # T5-11B would take 10 GB from the sampler and the decoder
    guidance = (7.0 if module.tokenizer.spatial > 1 else 1.0) if options.guidance is None else options.guidance
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        clip = module.generate(
            prompt,
            num_frames=size[0],
            height=size[1],
            width=size[2],
            given=given,
            negative_prompt=negative,
            steps=options.steps,
            guidance=guidance,
            seed=options.seed,
        )
    save_clip(clip[0], out, fps=options.fps or data.get("fps") or 16)
    print(f"Wrote {out}")
    return 0
