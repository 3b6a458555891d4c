"""`cosmos prepare`: encode a config's data into its cache, on each of its devices."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from lightning_cosmos.data.episodes.datamodule import EpisodeDataModule
from lightning_cosmos.data.folders.datamodule import FolderDataModule
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.errors import InputError, RunError, require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.runs import launchers
from lightning_cosmos.runs.loading import usable_device
from lightning_cosmos.runs.wiring import CosmosCLI


def prepare_run(args: Sequence[str], shard: int | None, num_shards: int | None, device: str | None) -> None:
    shard, num_shards = launchers.own_share(shard, num_shards)
    cli = CosmosCLI(args, "prepare")
    model, data = cli.model, cli.datamodule
    if not isinstance(model, DiffusionModule) or not isinstance(data, FolderDataModule | EpisodeDataModule):
        raise InputError("`cosmos prepare` works with DiffusionModule and FolderDataModule or EpisodeDataModule.")
    require(data.cache, "Say where the cache goes: --data.cache DIR")
    devices = [device] if device else _devices(cli.plain_config["trainer"], is_launched=num_shards is not None)
    with _helpers(args, devices):
        share, place = (shard, num_shards or len(devices)), usable_device(devices[0])
        _prepare(model, data, cli.trainer.default_root_dir, place, share)


def _prepare(model: DiffusionModule, data: Any, run: str, place: torch.device, share: tuple[int, int]) -> None:
    if isinstance(data, EpisodeDataModule):
        data.adapt_to(model)
        datasets = data.datasets(run)
        data.episode_cache(model).prepare(datasets, model.text_encoder, place, share, data.num_workers)
        return
    folder = data.folder(run)
    if folder is None:
        raise InputError("There is no data. Give a folder of clips or images: --data.root DIR")
    if data.root is None:
        write_world(folder, data.demo_files, data.settings.num_frames)
    data.plan.adapt_to(model)
    folders = [(folder, data.training_index(folder))]
    folders += [] if data.val_root is None else [(data.val_root, data.index(data.val_root))]
    entries = [entry for _, listed in folders for entry in listed]
    data.plan.check_sizes(model, entries)
    captions = model.standing_captions() if any(entry.embedding is None for entry in entries) else []
    data.latent_cache(model).prepare(folders, captions, model, place, share, data.num_workers)


def _devices(trainer: dict[str, Any], is_launched: bool) -> list[str]:
    """The GPUs that training would use on this machine or, under a launcher, this process's own."""
    present = 0 if trainer["accelerator"] == "cpu" else torch.cuda.device_count()
    if not present:
        return ["cpu"]
    if is_launched:
        return [launchers.own_gpu()]
    chosen = trainer["devices"]
    if isinstance(chosen, str) and chosen != "auto":
        chosen = [int(each) for each in chosen.split(",") if each.strip()] if "," in chosen else int(chosen)
    indices = chosen if isinstance(chosen, list) else range(present if chosen in ("auto", -1) else chosen)
    return [f"cuda:{index}" for index in indices if index < present] or ["cuda:0"]


@contextmanager
def _helpers(args: Sequence[str], devices: list[str]) -> Iterator[None]:
    """A process for each device but the first, which is this one's."""
    command = [sys.executable, "-m", "lightning_cosmos", "prepare", *args, f"--num_shards={len(devices)}"]
    others = {name: [f"--shard={shard}", f"--device={name}"] for shard, name in enumerate(devices) if shard}
    processes = {name: subprocess.Popen([*command, *own], stdin=subprocess.DEVNULL) for name, own in others.items()}
    try:
        yield
        if failed := [name for name, process in processes.items() if process.wait()]:
            raise RunError(f"Encoding failed on {', '.join(failed)}; see above. Run this again: finished work is kept.")
    finally:
        for process in processes.values():
            process.terminate()
            process.wait()
