"""`cosmos prepare`, from its options."""

import os
from collections.abc import Sequence

import torch

from lightning_cosmos.data.folders.datamodule import FolderDataModule
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.runs.loading import usable_device
from lightning_cosmos.runs.wiring import CosmosCLI


def _from_environment(default: int, *names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def prepare_run(args: Sequence[str], shard: int | None, num_shards: int | None, device: str | None) -> None:
    shard = _from_environment(0, "RANK", "SLURM_PROCID") if shard is None else shard
    num_shards = _from_environment(1, "WORLD_SIZE", "SLURM_STEP_NUM_TASKS") if num_shards is None else num_shards
    require(0 <= shard < num_shards, "--shard counts from 0, and must be less than --num_shards.")
    cli = CosmosCLI(args, "prepare")
    model, data = cli.model, cli.datamodule
    if not isinstance(model, DiffusionModule) or not isinstance(data, FolderDataModule):
        raise InputError("`cosmos prepare` works with DiffusionModule and FolderDataModule.")
    require(data.cache, "Say where the cache goes: --data.cache DIR")
    folder = data.folder(cli.trainer.default_root_dir)
    if folder is None:
        raise InputError("There is no data. Give a folder of clips or images: --data.root DIR")
    if data.root is None:
        write_world(folder, data.demo_files, data.settings.num_frames)
    entries = data.index(folder)
    frames, *size = data.clip_size
    model.check_size(frames if any(entry.kind == "video" for entry in entries) else 1, *size)
    if device is None and torch.cuda.is_available() and cli.plain_config["trainer"]["accelerator"] != "cpu":
        device = f"cuda:{_from_environment(0, 'LOCAL_RANK', 'SLURM_LOCALID') % torch.cuda.device_count()}"
    place = usable_device(device or "cpu")
    data.latent_cache(model).prepare(folder, entries, model, place, (shard, num_shards), data.num_workers)
