import os
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_cosmos import storage
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import find
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.data import StreamDataModule
from lightning_cosmos.errors import log, printable, require
from lightning_cosmos.parallel.context import context_of
from lightning_cosmos.runs import folder as run_folder
from lightning_cosmos.runs.claim import claimed
from lightning_cosmos.storage import uploads


class RunTrainer(Trainer):
    """Lightning's Trainer, whose `fit` first claims the run folder and resumes what it finds there."""

    run_config: dict[str, Any]
    changed_options: dict[str, tuple[Any, Any]]  # since the start that this one resumes
    resuming = False
    has_trained = False

    def checkpoint_folders(self) -> tuple[str, str]:
        saver = next((c for c in self.checkpoint_callbacks if isinstance(c, Checkpointer)), None)
        return (saver or Checkpointer()).folders(self)

    def fit(self, model: LightningModule, *args: Any, **kwargs: Any) -> None:
        self.changed_options, self.has_trained = {}, False
        if self.fast_dev_run:  # type: ignore[attr-defined]
            return super().fit(model, *args, **kwargs)
        root, (folder, fallback) = self.default_root_dir, self.checkpoint_folders()
        with ExitStack() as stack:
            if self.is_global_zero:
                stack.enter_context(claimed(root, lambda: self.has_trained))
            earlier = run_folder.stored_config(root)
            own = bool(find.list_checkpoints(folder, *([fallback] if earlier else [])))
            if earlier and own:
                run_folder.refuse_settled(earlier, self.run_config, root)
                self.changed_options = run_folder.changes(earlier, self.run_config)
            else:
                self._start_anew(earlier, fallback)
            start = kwargs.get("ckpt_path") or (folder if own else self.run_config.get("ckpt_path"))
            self.resuming = start is not None
            super().fit(model, *args, **{**kwargs, "ckpt_path": start})
        if self.is_global_zero and not self.has_trained and not self.should_stop:
            self._say_finished()

    def validate(self, model: LightningModule | None = None, *args: Any, **kwargs: Any) -> Any:
        """Unless this trainer has trained, or `ckpt_path` is given, it takes the run's newest checkpoint."""
        if "ckpt_path" not in kwargs and not self.global_step and find.list_checkpoints(*self.checkpoint_folders()):
            kwargs["ckpt_path"] = self.checkpoint_folders()[0]
        self.resuming = self.resuming or kwargs.get("ckpt_path") is not None
        results = super().validate(model, *args, **kwargs)
        recorded = {key: float(value) for key, value in self.callback_metrics.items() if key.startswith("val/")}
        return [{**recorded, **result} for result in results] if len(results) == 1 else results

    def _say_finished(self) -> None:
        limit = "max_steps" if 0 <= self.run_config["trainer"]["max_steps"] <= self.global_step else "max_epochs"
        log.info(f"This run has already finished, at iteration {self.global_step}. To go on, raise --trainer.{limit}.")
        if unused := [f"--{key}" for key in self.changed_options if not key.startswith("trainer.")]:
            log.warning(
                f"{', '.join(unused[:5])} changed, but nothing was trained. For a new run, choose another "
                "--trainer.default_root_dir."
            )

    def _start_anew(self, earlier: dict[str, Any] | None, fallback: str) -> None:
        root = self.default_root_dir
        if earlier:
            before = run_folder.flatten(earlier).get("checkpoint.dirpath") or storage.join(root, find.FOLDER)
            require(
                not find.list_checkpoints(before),
                f"--checkpoint.dirpath has changed, and this run's checkpoints are in {before}. Set it back, or move "
                "them to the new place.",
            )
        if self.is_global_zero and earlier is None:
            run_folder.set_aside(fallback)
        if self.is_global_zero and earlier != self.run_config:
            run_folder.store_config(root, self.run_config, replaces_another=earlier is not None)


class RunRecord(Callback):
    """The part of a `RunTrainer`'s bookkeeping that needs the other ranks, or the restored state."""

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        require(
            len(set(Ranks.of(trainer).each(lambda: trainer.resuming))) == 1,
            f"Only some ranks see a checkpoint for {trainer.default_root_dir}. All machines must share the run folder "
            "and --checkpoint.fallback_dir.",
        )

    def on_fit_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._configured = _optimizer_settings(trainer)
        for logger in trainer.loggers:
            logger.log_hyperparams(trainer.run_config)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        changed, root = trainer.changed_options, trainer.default_root_dir
        of_model = [f"--{key}" for key in changed if key.startswith("model.")]
        require(
            not of_model or self._configured == _optimizer_settings(trainer),
            f"{', '.join(of_model)} changed, but the checkpoint has put this module's optimizer back as it was. Undo "
            "the change, or let CosmosModule make the optimizer.",
        )
        trainer.has_trained = True
        if not trainer.is_global_zero or trainer.fast_dev_run:
            return
        if trainer.world_size > 1:
            sharing = f"; {size} share each sample" if (size := context_of(trainer).size) > 1 else ""
            log.info(f"Training on {trainer.world_size} ranks with {type(trainer.strategy).__name__}{sharing}")
        if trainer.global_step:
            log.info(f"Resuming from iteration {trainer.global_step}")
        for key, (before, now) in list(changed.items())[:10]:
            log.info(f"Changed since the last start: --{key} from {before} to {now}")
        if changed:  # only now, so that a start that fails leaves the working config in place
            run_folder.store_config(root, trainer.run_config, replaces_another=True)
        if isinstance(data := trainer.datamodule, StreamDataModule) and data.held_out:
            names = "".join(f"{printable(name)}\n" for name in sorted(data.held_out))
            uploads.put(storage.join(root, run_folder.HELD_OUT_FILE), names.encode())
        if slurm_logs := os.environ.get("SLURM_LOG_DIR"):
            uploads.put(storage.join(slurm_logs, run_folder.CONFIG_FILE), run_folder.config_bytes(trainer.run_config))


def _optimizer_settings(trainer: Trainer) -> list[tuple[Any, ...]]:
    """Those that a schedule does not move."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [(group.get("initial_lr", group.get("lr")), group.get("weight_decay"), group.get("eps")) for group in groups]
