"""From configs and options to a trainer, a module and data: the same for the command line and for notebooks."""

import argparse
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal, NamedTuple

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_cosmos import callbacks, internals, storage
from lightning_cosmos.checkpoints import VerifiedCheckpointIO
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.loggers import JSONLLogger, WandbRunLogger
from lightning_cosmos.modules import CosmosModule
from lightning_cosmos.modules.base import DEFAULT_OPTIMIZER
from lightning_cosmos.parallel.context_strategy import ContextSize
from lightning_cosmos.runs import parse_errors
from lightning_cosmos.runs.arguments import as_option, with_checked_configs, with_nulls_kept
from lightning_cosmos.runs.corrected_configs import with_values_kept
from lightning_cosmos.runs.evaluation_labels import EvaluationLabels
from lightning_cosmos.runs.strategies import sharing_samples
from lightning_cosmos.runs.trainer import RunRecord, RunTrainer

# The standard set, by option name, in the order that they run. `--NAME null` turns one off.
STANDARD: dict[str, tuple[type[Callback], dict[str, Any] | None]] = {
    "watchdog": (callbacks.Watchdog, {}),
    "job_info": (callbacks.JobInfo, {}),
    "parameter_report": (callbacks.ParameterReport, {}),
    "grad_clip": (callbacks.GradClip, {}),
    "ema": (callbacks.PowerEMA, {}),
    "loss_record": (callbacks.LossRecord, {}),
    "long_loss_record": (callbacks.LossRecord, {"logging_iter_multiplier": 10}),
    "optimizer_monitor": (callbacks.OptimizerMonitor, {}),
    "memory_monitor": (callbacks.GPUMemoryMonitor, {}),
    "iter_speed": (callbacks.IterSpeed, {}),
    "phase_timer": (callbacks.PhaseTimer, {}),
    "divergence_guard": (callbacks.DivergenceGuard, {}),
    "validation": (callbacks.Validation, {}),
    "preview": (callbacks.SamplePreview, None),
    "evaluation": (callbacks.Evaluation, None),
    "checkpoint": (callbacks.Checkpointer, {}),
}
_FOR_VALIDATE = ("watchdog", "ema", "loss_record", "checkpoint")
_TRAINER_DEFAULTS = {
    "default_root_dir": "runs/default",
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "check_val_every_n_epoch": None,  # so that EarlyStopping and ModelCheckpoint act after each validation
    "enable_model_summary": False,
    "inference_mode": False,  # FSDP2 keeps gathered tensors between passes
}
_STRICT_PARSER = {"exit_on_error": False, "allow_abbrev": False}  # a later option would break an abbreviation
# Advice that does not apply to an endless, resumable stream, and notices meant for library authors.
_NOISE = (
    ".*does not have many workers.*",
    ".*LightningCLI's args parameter.*",
    ".*callbacks used to create the checkpoint.*",
    ".*LeafSpec.*",
    ".*GPU available but not used.*",
    ".*`max_epochs` was not set.*",
    ".*AccumulateGrad node's stream does not match.*",  # Lightning builds DDP on a stream of its own
)


class CosmosCLI(LightningCLI):
    trainer: RunTrainer

    def __init__(self, args: Sequence[str], command: str, objects: Sequence[Any] = ()) -> None:
        """`objects` are callbacks and loggers that join the configured ones."""
        self.command, self._objects = command, objects
        quiet_libraries()
        super().__init__(
            LightningModule,
            LightningDataModule,
            save_config_callback=None,
            trainer_class=RunTrainer,
            trainer_defaults=dict(_TRAINER_DEFAULTS),
            seed_everything_default=0,
            parser_kwargs={"prog": f"cosmos {command}", **_STRICT_PARSER},
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=with_checked_configs(args),
            run=False,
            auto_configure_optimizers=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, (kind, arguments) in STANDARD.items():
            default = None if arguments is None else _spec("callbacks", kind.__name__, **arguments)
            summary = (kind.__doc__ or "").partition("\n")[0]
            parser.add_argument(f"--{name}", type=kind | None, default=default, help=summary)
        parser.add_argument("--wandb", type=WandbRunLogger | None, default=None, help="Also log to Weights & Biases.")
        sharing = "The ranks that share each sample, for clips too long for one GPU."
        parser.add_argument("--context_parallel", type=ContextSize | None, default=None, help=sharing)
        parser.add_argument("--log_level", type=Literal["DEBUG", "INFO", "WARNING", "ERROR"], default="INFO")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to continue, if the run has none yet.")
        parser.set_defaults(model=_spec("modules", "DiffusionModule"), data=_spec("data", "FolderDataModule"))

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            try:
                super().parse_arguments(parser, with_nulls_kept(args))
            except argparse.ArgumentError as error:
                if 'Parser key "optimizer"' not in str(error):
                    raise
                # Settings for an optimizer that no config has named are meant for the default one.
                args = [as_option("model.optimizer", DEFAULT_OPTIMIZER), *args]
                super().parse_arguments(parser, with_nulls_kept(args))
            if kept := with_values_kept(args, self.config.trainer.default_root_dir):
                super().parse_arguments(parser, with_nulls_kept(kept))
        except argparse.ArgumentError as error:
            raise InputError(parse_errors.explain(str(error), parser.get_defaults().keys())) from error

    def before_instantiate_classes(self) -> None:
        log.setLevel(self.config.log_level)
        options = self.config.trainer
        if str(options.default_root_dir).startswith("file://"):
            options.default_root_dir = storage.normalize(options.default_root_dir)
        require(
            not str(options.strategy).startswith(("fsdp", "ddp_spawn", "ddp_fork")),
            f"--trainer.strategy {options.strategy} is not supported here. Use --config fsdp or --config ddp.",
        )
        self.plain_config = storage.redact(yaml.safe_load(self.parser.dump(self.config, skip_unset=False)))
        self.config_dump = deepcopy(self.plain_config)  # for hyperparameters: redacted, and not dumped a second time
        if self.command != "fit":
            self.config.wandb = None
        if self.command == "prepare":  # it trains nothing, so it needs neither the job's GPUs nor its strategy
            self.config.trainer.update(Namespace(accelerator="cpu", devices=1, num_nodes=1, strategy="auto"))
        if self.config.wandb is not None and self.config.wandb.init_args.save_dir == ".":
            self.config.wandb.init_args.save_dir = self.config.trainer.default_root_dir

    def instantiate_trainer(self, **kwargs: Any) -> RunTrainer:
        made, options = self.config_init, self.config_init.trainer
        names = [name for name in STANDARD if self.command == "fit" or name in _FOR_VALIDATE]
        if options.enable_checkpointing is False or options.fast_dev_run:
            names.remove("checkpoint")
        extra = _listed(options.callbacks) if self.command == "fit" else []
        extra += [item for item in self._objects if isinstance(item, Callback)]
        chosen = [made[name] for name in names if made[name] is not None]
        if any(isinstance(callback, callbacks.GradClip) for callback in extra):  # two would clip twice
            chosen = [callback for callback in chosen if not isinstance(callback, callbacks.GradClip)]
        # Before those that validate, draw and save, which must see the step complete.
        late = [c for c in chosen if isinstance(c, callbacks.Validation | callbacks.SamplePreview)]
        chosen = [*(c for c in chosen if c not in late), *extra, *late]
        if options.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in chosen):
            chosen.append(callbacks.StepProgressBar())
        saves = any(isinstance(c, callbacks.Checkpointer | ModelCheckpoint) for c in chosen)
        loggers: list[Logger] = []
        if options.logger is not False:
            own = JSONLLogger(options.default_root_dir)
            loggers = [own, *_listed(made.wandb), *_listed(None if options.logger is True else options.logger)]
            loggers += [item for item in self._objects if isinstance(item, Logger)]
        if self.config.context_parallel is not None and self.command != "prepare":
            options.strategy = sharing_samples(options.strategy, self.config.trainer.strategy, made.context_parallel)
        trainer = super().instantiate_trainer(callbacks=chosen, logger=loggers or False, enable_checkpointing=saves)
        assert isinstance(trainer, RunTrainer)
        trainer.run_config = self.plain_config
        trainer.callbacks.insert(0, EvaluationLabels())  # type: ignore[attr-defined]
        if self.command == "fit":
            trainer.callbacks.insert(0, RunRecord())  # type: ignore[attr-defined]
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = VerifiedCheckpointIO()
        return trainer

    def after_instantiate_classes(self) -> None:
        if isinstance(self.model, CosmosModule):
            self.model.configured_args = self.plain_config["model"].get("init_args", {})


def quiet_libraries() -> None:
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in (internals.RECOMPUTE_LOGGER, "torchao"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _spec(package: str, name: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": f"lightning_cosmos.{package}.{name}", "init_args": arguments}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Run(NamedTuple):
    trainer: RunTrainer
    model: LightningModule
    data: LightningDataModule


def build(config: str | os.PathLike[str] | Sequence[str], overrides: Mapping[str, Any] | None = None) -> Run:
    """A trainer, a module and data, wired as `cosmos fit` wires them. The trainer resumes its run folder.

    Args:
        config: A config's name or path, or several to apply in order.
        overrides: Values by the names of their command-line options. Parts such as `EDM()` may be objects, and so may
            `trainer.callbacks` and `trainer.logger`, which join the standard ones.

    Example::

        trainer, model, data = build("quickstart", {"trainer.max_steps": 200})
        trainer.fit(model, datamodule=data)
    """
    require(not isinstance(config, Mapping), "The config is a name or a path. A dict of values goes in `overrides`.")
    configs = [config] if isinstance(config, str | os.PathLike) else config
    args = [f"--config={os.fspath(item)}" for item in configs]
    objects: list[Any] = []
    for name, value in (overrides or {}).items():
        key, attached = name.removeprefix("--"), [x for x in _listed(value) if isinstance(x, Callback | Logger)]
        if key.rstrip("+") in ("trainer.callbacks", "trainer.logger") and attached:
            objects += attached
            args += [as_option(f"{key.rstrip('+')}+", item) for item in _listed(value) if item not in attached]
        else:
            args.append(as_option(key, value))
    cli = CosmosCLI(args, "fit", objects=objects)
    assert cli.datamodule is not None
    return Run(cli.trainer, cli.model, cli.datamodule)
