"""The jobs that take a config: `cosmos fit`, `validate` and `check`."""

import os
import pkgutil
from collections.abc import Sequence
from contextlib import suppress

import torch
from jsonargparse import Namespace

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.data.episodes.datamodule import EpisodeDataModule
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.records import EpisodeDataset
from lightning_cosmos.data.folders.bucket_report import BucketReport, report_buckets
from lightning_cosmos.data.folders.datamodule import FolderDataModule
from lightning_cosmos.data.folders.index import FolderIndex
from lightning_cosmos.diffusion import Cosmos3Flow
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.loggers.rows import EVAL_FILE
from lightning_cosmos.runs.folder import CONFIG_FILE
from lightning_cosmos.runs.wiring import CosmosCLI


def fit_run(args: Sequence[str]) -> None:
    require(args, "Say what to train. To try it: cosmos fit --config quickstart")
    cli = CosmosCLI(args, "fit")
    trainer = cli.trainer
    trainer.fit(cli.model, datamodule=cli.datamodule)
    if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    root = storage.normalize(trainer.default_root_dir)
    if trainer.has_trained:
        log.info(f"Finished at iteration {trainer.global_step}.")
    places = {"Run folder": root}
    with suppress(Exception):  # the run is safe; only this summary is not
        for name in sorted({"metrics.jsonl", "samples"} & set(storage.within(10, lambda: storage.list_names(root)))):
            places[name.partition(".")[0].title()] = f"{root}/{name}"
        places["Checkpoint"] = find.list_checkpoints(trainer.checkpoint_folders()[0])[0].path
    if isinstance(cli.datamodule, FolderDataModule) and trainer.has_trained and (data := cli.datamodule.footage()):
        places["Data"] = data
    for name, place in places.items():
        log.info(f"  {name + ':':12}{storage.redact(place)}")


def validate_run(args: Sequence[str]) -> None:
    if args and not args[0].startswith("-"):
        run, *rest = args
        is_run = storage.exists(config := storage.join(run, CONFIG_FILE))
        require(is_run, f"{run} has no {CONFIG_FILE}. Give a run folder; a checkpoint goes in --ckpt_path.")
        # The stored ckpt_path is where the run started from, and its machines may not be here.
        args = [f"--config={config}", f"--trainer.default_root_dir={run}", "--ckpt_path=null"]
        args += ["--trainer.devices=1", "--trainer.num_nodes=1", "--context_parallel=1", *rest]
    cli = CosmosCLI(args, "validate")
    trainer, model = cli.trainer, cli.model
    folders = trainer.checkpoint_folders()
    given = {"ckpt_path": cli.config.ckpt_path} if cli.config.ckpt_path else {}
    has_weights = getattr(model, "pretrained", None) or getattr(model, "init_from", None)
    found = given or has_weights or find.list_checkpoints(*folders)
    require(found, f"There is no checkpoint in {folders[0]}. Train first, or give --ckpt_path or --model.pretrained.")
    trainer.validate(model, datamodule=cli.datamodule, verbose=False, **given)
    if trainer.is_global_zero:
        log.info(f"Wrote {storage.join(trainer.default_root_dir, EVAL_FILE)}")


class _CheckCLI(CosmosCLI):
    """Builds no trainer and no weights, and leaves out a model that would have to be fetched."""

    def instantiate_classes(self) -> None:
        parts, model = Namespace(data=self.config.data), self.config.model
        pretrained = model.get("init_args.pretrained")
        shapes_buckets = any(self.config.data.get(f"init_args.{name}") for name in ("buckets", "bucket_frames"))
        is_new = not pretrained and not model.get("init_args.init_from")
        if is_new or (shapes_buckets and (not pretrained or os.path.exists(pretrained))):
            parts.model = model
        with torch.device("meta"):
            made = self.parser.instantiate_classes(parts)
        self.model, self.datamodule = made.get("model"), made.data


def check_run(args: Sequence[str]) -> tuple[FolderIndex, list[str], BucketReport] | EpisodeDataset:
    """The files that `cosmos fit` would find with these options, its warnings and its buckets; or the episodes."""
    cli = _CheckCLI(args, "check")
    model, data = cli.model, cli.datamodule
    if isinstance(data, EpisodeDataModule) and data.roots:
        require(len(data.roots) == 1, "This config names several datasets. Check each: cosmos check DIR --config ...")
        return open_dataset(data.roots[0], data.columns, for_report=True)
    if not isinstance(data, FolderDataModule) or data.root is None:
        raise InputError("This config names no data folder. Give one: cosmos check DIR --config ...")
    if objective := cli.config.model.get("init_args.objective.class_path"):  # the model itself may not be built
        data.plan.reads_fps = issubclass(pkgutil.resolve_name(objective), Cosmos3Flow)
    data.plan.adapt_to(model)
    index, warnings = data.survey(data.root)
    if not index.usable:
        return index, warnings, BucketReport()
    data.plan.check_sizes(model, index.usable)
    warnings += data.plan.check_mix(index.usable)
    if not data.plan.has_table:
        return index, warnings, BucketReport()
    return index, warnings, report_buckets(data.plan, index.usable, data.batch_size, data.image_fraction)
