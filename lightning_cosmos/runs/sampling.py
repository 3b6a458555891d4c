"""From a run or a model, and the user's files, to video files."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import log, require
from lightning_cosmos.media.writing import write_media
from lightning_cosmos.modules import ActionModule, DiffusionModule
from lightning_cosmos.modules.long_video import chunk_count, generate_chunks
from lightning_cosmos.networks import lora_files, sources
from lightning_cosmos.parallel.context_strategy import ContextSize
from lightning_cosmos.runs import launchers, sample_ranks
from lightning_cosmos.runs.action_sampling import Imagining, Start
from lightning_cosmos.runs.contenders import contenders
from lightning_cosmos.runs.loading import is_a_model, model_from, module_from, usable_device
from lightning_cosmos.runs.prompt_files import read_prompts
from lightning_cosmos.runs.sample_inputs import (
    frame_rate,
    last_frames,
    read_extra_inputs,
    text_embedding,
    trained_size_like,
)
from lightning_cosmos.runs.sample_plan import Prompts, Video, chosen_suffix, file_names, planned_videos
from lightning_cosmos.runs.sample_records import as_comment

_TEXT_BYTES = 2 << 30  # of embeddings that wait for their videos


def sample_run(
    run: storage.Location,
    out: storage.Location | None = None,
    *,
    prompt: Prompts = "",
    prompt_file: storage.Location | None = None,
    seed: int | Collection[int] = 0,
    negative_prompt: str | None = None,
    embedding: str | None = None,
    negative_embedding: str | None = None,
    image: str | None = None,
    video: str | None = None,
    given_frames: int | None = None,
    frames: int | None = None,
    overlap: int = 1,
    lora: lora_files.Choice = (),
    extra_inputs: str | None = None,
    fps: float | None = None,
    zoom: int = 1,
    device: str | None = None,
    ema: bool = True,
    pretrained: storage.Location | None = None,
    model: str | None = None,
    shard: int | None = 0,
    num_shards: int | None = 1,
    context_parallel: ContextSize | None = None,
    shard_weights: bool | None = None,
    actions: str | None = None,
    episode: int | str | None = None,
    data_root: storage.Location | None = None,
    **options: Any,
) -> Any:
    """`cosmos sample`, with the same options. Returns the file's name, or for lists or a file of prompts a list.

    `prompt` and `seed` may be lists, and an entry of `prompt` a list with one for each chunk. `shard=None` and
    `num_shards=None` take those of torchrun or srun, as the command does.
    """
    require(fps is None or 0.01 <= fps <= 1000, f"--fps is {fps}; use 0.01 to 1000.")
    require(1 <= zoom <= 64, f"--zoom is {zoom}; use 1 to 64.")
    require(given_frames is None or image or video, "--given_frames needs a --video to take them from.")
    require(not (prompt and prompt_file), "There is both a --prompt and a --prompt_file. Leave one out.")
    videos, suffix = planned_videos(read_prompts(prompt_file) if prompt_file else prompt, seed), chosen_suffix(out)
    lengths = {len(each.prompts) for each in videos}
    require(not embedding or videos[-1].number + max(lengths) == 1, "--embedding stands for one prompt. Leave it out.")
    is_one = isinstance(prompt, str) and not prompt_file and not isinstance(seed, Collection)
    team = sample_ranks.join(context_parallel, device)
    if not (share := _share(len(videos), shard, num_shards, out, team)) and team.context.size == 1:
        return []
    if not device and torch.cuda.is_available():
        device = launchers.own_gpu() if len(share) < len(videos) else "cuda"
    place = team.device or usable_device(device or "cpu")

    def load() -> tuple[tuple[DiffusionModule, Any, dict[str, Any]], int]:
        opened = _open(run, ema, pretrained, model, lora_files.strengths(lora))
        return opened, team.place(opened[0], place, options.get("dtype"), shard_weights)

    module, data, weights = team.in_turns(load)

    source = image or video
    if isinstance(module, ActionModule):
        for_text = {
            "negative_prompt": negative_prompt,
            "embedding": embedding,
            "negative_embedding": negative_embedding,
        }
        others = {
            "given_frames": given_frames,
            "overlap": None if overlap == 1 else overlap,
            "extra_inputs": extra_inputs,
        }
        start = Start(actions, episode, data_root, source, frames)
        world = Imagining(module, lambda: contenders([run], ema, pretrained)[0], start, options | for_text | others)
        files = {"actions": actions, "image": image, "video": video}
        record = {"weights": weights, **world.record, **{name: _shown(file) for name, file in files.items() if file}}
        names = team.context.first(file_names(videos, out, suffix or ".mp4"))
        writer = _Writer(team, record, fps or module.sample_fps(), zoom)
        require(zoom == 1 or zoom * max(world.first.shape) <= 4096, f"--zoom {zoom} gives over 4096 pixels. Use less.")
        with module.inference(options.get("dtype"), options.get("compile"), True), team.context.splitting():
            for index in share:
                _, prompts, own_seed = videos[index]
                writer.write(world.chunks(prompts, own_seed), world.chunk_count, names[index], prompts, own_seed)
        return names[0] if is_one else [names[index] for index in share]
    is_for_actions = actions or episode is not None or data_root
    require(not is_for_actions, "--actions, --episode and --data.root are for a world model, which this is not.")
    if suffix == ".png" and not source and (frames or max(lengths)) == 1:
        options.setdefault("num_frames", 1)
    if source and options.get("height") is None and options.get("width") is None:
        options |= trained_size_like(source, data.get("buckets", ()), module.clip_size)
    size = module.sample_size(*map(options.get, ("num_frames", "height", "width")))
    require(zoom == 1 or zoom * max(size[1:]) <= 4096, f"--zoom {zoom} gives over 4096 pixels a side. Use less.")
    counts = {n: chunk_count(n, frames, size[0], overlap, module.tokenizer.temporal) for n in lengths}
    _check_kind(module, size[0], "num_frames" in options, source, suffix == ".mp4" and out, max(counts.values()))
    options = module.sampling_options(size[0]) | {name: value for name, value in options.items() if value is not None}
    reads_fps = getattr(module.net, "reads_fps", False)
    if reads_fps and video and not fps:  # any other rate would misstate how far apart the given frames are
        fps = frame_rate(video)
    clips = [(*size, fps := module.sample_fps(fps))]
    options |= {"fps": fps} if reads_fps else {}
    length = data.get("text_length", 512)
    worded = None if negative_prompt is None else module.worded([negative_prompt], clips, negative=True)[0]
    negative = text_embedding(module, worded, negative_embedding, length)
    if negative is None and options["guidance"] and (negative := module.negative_embedding(clips)) is not None:
        negative_prompt = module.standing_captions()[0]

    files = {"embedding": embedding, "negative_embedding": negative_embedding, "extra_inputs": extra_inputs}
    record = {"weights": weights, **options, **dict(zip(("num_frames", "height", "width"), size, strict=True))}
    record |= {"frames": frames, "overlap": overlap, "negative_prompt": negative_prompt}
    record |= {name: _shown(file) for name, file in (files | {"image": image, "video": video}).items() if file}
    if source:
        options["given"] = last_frames(source, bool(image), given_frames, size, module.tokenizer.temporal)
        record["given_frames"] = options["given"].shape[2]
    if extra_inputs:
        options["extra_inputs"] = read_extra_inputs(extra_inputs)
    options |= {"frames": frames, "overlap": overlap, "negative_prompt": negative}
    options |= {"progress": False} if team.context.rank else {}

    suffix = suffix or (".png" if size[0] == 1 else ".mp4")
    names = team.context.first(file_names(videos, out, suffix))
    writer = _Writer(team, record, fps, zoom)
    for group, texts in _embedded(module, videos, share, embedding, length, clips):
        with module.inference(options.get("dtype")), team.context.splitting():
            for index in group:
                _, prompts, own_seed = videos[index]
                chunks = generate_chunks(module, [texts[each] for each in prompts], seed=own_seed, **options)
                writer.write(chunks, counts[len(prompts)], names[index], [] if embedding else prompts, own_seed)
    return names[0] if is_one else [names[index] for index in share]


class _Writer(NamedTuple):
    team: sample_ranks.Team
    record: dict[str, Any]
    fps: float
    zoom: int

    def write(self, chunks: Iterator[Tensor], count: int, name: Any, prompts: list[str], seed: int) -> None:
        if self.team.context.rank:  # it helps, and the first rank writes
            deque(chunks, maxlen=0)
            return
        comment = as_comment({"prompts": prompts, "seed": seed, **self.record}, os.path.splitext(name)[1].lower())
        write_media(_as_arrays(chunks, count, self.zoom), name, self.fps, comment)
        log.info(f"Wrote {storage.redact(os.fspath(name))}")


def _share(count: int, shard: int | None, num_shards: int | None, out: Any, team: sample_ranks.Team) -> range:
    """The videos of this process. One alone is not shared: each rank of a script may ask for its own."""
    if team.context.size > 1:  # the launcher's ranks are taken
        shard, num_shards = shard or 0, num_shards or 1
    elif count == 1 and shard is None and num_shards is None:
        return range(1)
    shard, shards = launchers.own_share(0 if shard is None and num_shards == 1 else shard, num_shards)
    place, places = shard * team.groups + team.group, (shards or 1) * team.groups
    share, who = range(place, count, places), "Rank" if team.context.size == 1 else "Group"
    if places > 1:
        require(out, "Several ranks share these videos, so say where they go: --out FOLDER")
        if team.context.rank == 0:
            log.info(f"{who} {place} of {places} makes {len(share)} of the {count} videos.")
    return share


def _open(
    run: storage.Location, ema: bool, pretrained: Any, model: str | None, files: list[tuple[str, float]]
) -> tuple[DiffusionModule, Any, dict[str, Any]]:
    """The module, what it knows of its training data, and the record of its weights."""
    weights: dict[str, Any] = {"source": _shown(run)}
    checkpoint = {} if is_a_model(run) else open_weights(run)
    if not checkpoint:
        module = model_from(run, ema, pretrained, model=model)
        vae = getattr(module.tokenizer, "source", None)  # a world model's export may work on pixels
        has_encoders = vae is None or (sources.locate(str(vae), "vae") / "vae").is_dir()
        require(has_encoders, f"{_shown(pretrained or run)} has no VAE. Give the model's pipeline in --pretrained.")
    else:
        require(model is None, "--model names a base model's release, and a run knows its own. Leave it out.")
        module = module_from(checkpoint, ema, pretrained)
        weights |= {"iteration": checkpoint.get("global_step"), "ema": ema and EMA_KEY in checkpoint}
        weights |= {"base": _shown(module.pretrained)} if module.pretrained else {}
    if files:
        module.merge_lora([f"{file}:{strength}" for file, strength in files])
        weights["lora"] = [{"file": _shown(file), "strength": strength} for file, strength in files]
    return module, contracts.trained_on(checkpoint), weights


def _shown(place: storage.Location) -> str:
    return storage.redact(sources.portable(os.fspath(place)))


def _check_kind(module: DiffusionModule, length: int, is_chosen: bool, source: Any, mp4: Any, chunks: int) -> None:
    """That the model is asked for what it has learnt: pictures, or clips with or without given frames."""
    one_frame = "--num_frames is 1" if is_chosen else "this model trained on images only"
    conditioning = module.conditioning
    if length == 1 and mp4:
        log.warning(f"{one_frame}, so {mp4} will have one frame. End --out in .png for a picture.")
    if source:
        require(length > 1, f"No frame can follow {source}: {one_frame}. Leave it out, or ask for more --num_frames.")
    elif length > 1 and conditioning.needs_frames:
        log.warning("this model always trained with given frames, so expect a poor clip without --image or --video.")
    if chunks > 1 and 1 in (conditioning.frame_probabilities[0], conditioning.frame_dropout):
        log.warning("this model never trained with given frames, so expect a jump at the start of each chunk.")


def _embedded(
    module: DiffusionModule, videos: Sequence[Video], share: range, embedding_file: str | None, length: int, clips: Any
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Groups of videos with their prompts' embeddings. The text encoder is unloaded while a group is sampled."""
    group: list[int] = []
    texts: dict[str, Tensor] = {}
    for index in share:
        group.append(index)
        for prompt in videos[index].prompts:
            if prompt not in texts:
                texts[prompt] = text_embedding(module, module.worded([prompt], clips)[0], embedding_file, length).cpu()
        if index == share[-1] or sum(text.nbytes for text in texts.values()) > _TEXT_BYTES:
            if module.text_encoder is not None:
                module.text_encoder.unload()  # T5-11B would take 10 GB from the sampler and the decoder
            yield group, texts
            group.clear()
            texts.clear()


def _as_arrays(chunks: Iterator[Tensor], count: int, zoom: int) -> Iterator[np.ndarray]:
    for number in range(1, count + 1):
        if count > 1:
            log.info(f"Chunk {number} of {count}")
        yield next(chunks)[0].permute(1, 2, 3, 0).cpu().numpy().repeat(zoom, 1).repeat(zoom, 2)
