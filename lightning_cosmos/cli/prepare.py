import os

import torch

from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.cli.run_options import usable_device
from lightning_cosmos.data.folders.datamodule import FolderDataModule
from lightning_cosmos.data.folders.preparation import fill_cache
from lightning_cosmos.data.folders.shapes import write_world
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.runs.wiring import CosmosCLI

_NOTES = (
    "Encode --data.root into --data.cache, with the options that `cosmos fit` will have. Run it again to resume, or "
    "after a change. Under torchrun or srun the ranks share the work; by hand, give --shard I --num_shards N. "
    "--device chooses where the encoders run."
)


def _from_environment(default: int, *names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def main(argv: list[str]) -> int:
    parser = PlainParser("prepare", _NOTES, add_help=False)
    parser.add_argument("--shard", type=int, default=_from_environment(0, "RANK", "SLURM_PROCID"))
    parser.add_argument("--num_shards", type=int, default=_from_environment(1, "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    parser.add_argument("--device")
    options, rest = parser.parse_known_args(argv)
    require(0 <= options.shard < options.num_shards, "--shard counts from 0, and must be less than --num_shards.")
    cli = CosmosCLI(rest, "prepare", _NOTES)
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
    device = options.device or "cpu"
    if options.device is None and torch.cuda.is_available() and cli.plain_config["trainer"]["accelerator"] != "cpu":
        device = f"cuda:{_from_environment(0, 'LOCAL_RANK', 'SLURM_LOCALID') % torch.cuda.device_count()}"
    share = (options.shard, options.num_shards)
    fill_cache(data.latent_cache(model), folder, entries, model, usable_device(device), share, data.num_workers)
    return 0
