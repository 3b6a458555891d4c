import warnings
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor

from lightning_cosmos import internals, storage
from lightning_cosmos.callbacks.divergence_guard import DivergenceGuard
from lightning_cosmos.callbacks.every_n import EveryN, callbacks_of
from lightning_cosmos.callbacks.long_task import LongTask, Outset
from lightning_cosmos.callbacks.power_ema import PowerEMA, trained_weights
from lightning_cosmos.callbacks.timing import paused
from lightning_cosmos.callbacks.watchdog import feed_watchdogs
from lightning_cosmos.checkpoints import find
from lightning_cosmos.checkpoints.early_stops import EarlyStops
from lightning_cosmos.checkpoints.io import DEFAULT_TIMEOUT, VerifiedCheckpointIO, copy_checkpoint
from lightning_cosmos.checkpoints.position import Position
from lightning_cosmos.checkpoints.ranks import Ranks, host_group
from lightning_cosmos.checkpoints.saver import BackgroundSaver
from lightning_cosmos.checkpoints.signals import DATA_FAILED, StopRequests
from lightning_cosmos.data.look_ahead import LookAheadLoader, raise_if
from lightning_cosmos.data.stream_module import StreamDataModule
from lightning_cosmos.data.workers import shield_worker
from lightning_cosmos.errors import RunError, brief, log, require
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.strategy import FSDP2Strategy

_RESTARTED_LOADER = "You're resuming from a checkpoint that ended before the epoch ended"  # Lightning's warning


class Checkpointer(EveryN, Checkpoint):
    """Save verified checkpoints in the background: periodically, at the end, and on SIGTERM, SIGUSR1 or Ctrl-C.

    After a signal it finishes the step, saves, and exits with 128 plus the signal's number. It also saves before a
    failure between two steps, as of the data or of a validation, ends the run.

    Args:
        every_n: Optimizer steps between checkpoints; with 0 it saves only at the end and on a signal.
        keep: How many to keep; None keeps all.
        dirpath: A path or URL. By default `checkpoints` in the trainer's `default_root_dir`.
        fallback_dir: A local folder for checkpoints that `dirpath` does not take. By default in the user's cache.
        timeout: Seconds for which a failing or frozen write is retried, before the fallback is used.
        skip_trained_batches: On resume, shuffle the epoch as before and read past its trained batches. This concerns
            loaders that have a length and no state of their own.

    Example::

        trainer = Trainer(default_root_dir="runs/a", callbacks=[Checkpointer(every_n=500)])
        trainer.fit(model, loader, ckpt_path=find_checkpoint("runs/a"))
    """

    def __init__(
        self,
        every_n: int = 1000,
        keep: int | None = 3,
        *,
        dirpath: str | None = None,
        fallback_dir: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        skip_trained_batches: bool = True,
    ) -> None:
        super().__init__(every_n, barrier_after_run=False)
        require(keep is None or keep >= 1, f"Checkpointer: keep is {keep}; use 1 or more, or null to keep all.")
        require(timeout > 0, f"Checkpointer: timeout is {timeout}; use a positive number of seconds.")
        require(not fallback_dir or storage.is_local(fallback_dir), "Checkpointer: fallback_dir must be a local path.")
        self.keep = keep
        self.dirpath = dirpath
        self.fallback_dir = fallback_dir
        self.timeout = timeout
        self.skip_trained_batches = skip_trained_batches
        self.best_model_path = ""  # the newest, as with a ModelCheckpoint that monitors nothing
        self._saver: BackgroundSaver | None = None
        self._stop: StopRequests | None = None
        self._position: Position
        self._early_stops: EarlyStops
        self._saved = 0  # the iteration of the latest save, or of the start
        self._owed = False  # a save was put off because its step was unstable
        self._after_epoch = False  # the latest save is to be redone after the epoch's validation and last hooks
        self._start_checked = False
        self._prepared = False
        self._stop_put_off = False
        self._training = False
        self._mid_step = False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_saver": None, "_stop": None, "_position": None, "_early_stops": None}

    def folders(self, trainer: Trainer) -> tuple[str, str]:
        """Where checkpoints go, and where they go if that fails."""
        folder = storage.normalize(self.dirpath or storage.join(trainer.default_root_dir, find.FOLDER))
        return folder, find.fallback_for(folder, self.fallback_dir)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(isinstance(trainer, Trainer), "Checkpointer needs `lightning.pytorch`, not `pytorch_lightning`.")
        strategy = trainer.strategy
        foreign_shards = isinstance(strategy, ModelParallelStrategy) and not isinstance(strategy, FSDP2Strategy)
        require(
            not foreign_shards and not internals.saves_fsdp1_shards(strategy),
            f"Checkpointer cannot resume {type(strategy).__name__}'s sharded format. Use "
            "lightning_cosmos.parallel.FSDP2Strategy, or FSDPStrategy with state_dict_type='full'.",
        )
        if type(strategy.checkpoint_io) is TorchCheckpointIO:  # one that the user chose stays
            strategy.checkpoint_io = VerifiedCheckpointIO()
        chosen = strategy.checkpoint_io
        self._io = chosen if isinstance(chosen, VerifiedCheckpointIO) else VerifiedCheckpointIO()
        folder, fallback = self.folders(trainer)
        self._io.fallbacks[folder], self._io.loaded = fallback, None
        # Lightning takes the first checkpoint callback for `ckpt_path="best"`, and ours must see the others' state.
        order = callbacks_of(trainer, Callback)
        trainer.callbacks = sorted(order, key=lambda callback: isinstance(callback, Checkpointer))  # type: ignore[attr-defined]
        if stage != "fit":
            return
        self._start_checked = self._training = False
        self._early_stops = EarlyStops(trainer)
        savers = callbacks_of(trainer, Checkpointer)
        alone = sum(saver.folders(trainer)[0] == folder for saver in savers) == 1
        require(alone, f"Two Checkpointers would prune each other's files in {folder}. Give each its own dirpath.")
        ranks = Ranks.of(trainer, host_group(trainer))
        self._saver = BackgroundSaver(folder, fallback, self.keep, self.timeout, ranks, lambda: feed_watchdogs(trainer))
        self._stop = StopRequests(trainer, host_group(trainer), self.resources) if savers[-1] is self else None
        self.resources.callback(self._saver.close)
        position = self._position = Position(trainer, self.skip_trained_batches, lambda: feed_watchdogs(trainer))
        # Only an ordinary loader's replay needs more than Lightning's hooks. A stream keeps its own position.
        if self.skip_trained_batches and not isinstance(trainer.datamodule, StreamDataModule):  # type: ignore[attr-defined]
            hooks = (lambda: self._before_epoch(trainer), position.before_loader_opens, position.before_first_batch)
            self.resources.enter_context(internals.epoch_hooks(trainer, *hooks))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stop:  # one of several is enough
            self._early_stops.enforce()

    def check_start(self, trainer: Trainer) -> None:
        if self._saver is not None and not self._start_checked:
            self._start_checked = True
            self._saver.damaged = find.damaged_after(self.folders(trainer)[0], trainer.global_step, Ranks.of(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._saved = trainer.global_step
        self._owed = self._after_epoch = self._prepared = False
        loader = trainer.train_dataloader
        if getattr(loader, "num_workers", 0) and loader.worker_init_fn is not shield_worker and trainer.is_global_zero:  # type: ignore[union-attr]
            log.warning(
                "a SIGTERM to the whole job would end the loader's workers before the run can save, unless their "
                "worker_init_fn is or calls lightning_cosmos.data.shield_worker."
            )
        if self._position.take_over_resume():
            self.resources.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", _RESTARTED_LOADER)
        self._training, self._mid_step = True, False
        self.stop_if_asked(trainer)
        if self._stop:  # one of several is enough
            with self._position.loaded_generators():
                for task in callbacks_of(trainer, LongTask):
                    task.redo_if_owed(trainer)

    def _before_epoch(self, trainer: Trainer) -> None:
        self._position.before_epoch()
        if self._after_epoch:
            self._save(trainer, prune=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.on_epoch_end()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._position.on_batch_start()
        self._mid_step = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stop, self._stop_put_off = trainer.should_stop or self._stop_put_off, False
        if trainer.global_step == self._iteration:
            if stop and pl_module.automatic_optimization:  # half a step, as `max_time` leaves, cannot be saved
                trainer.should_stop, self._stop_put_off = False, True
            return
        trainer.should_stop = stop
        self._position.on_step_end()
        self._mid_step = False
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self.stop_if_asked(trainer)
        if not self._prepared and trainer.strategy.root_device.type == "cuda":
            self._prepare(trainer, pl_module)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        # Only our loaders are known to give all ranks equally many batches.
        in_step = trainer.world_size == 1 or isinstance(trainer.val_dataloaders, LookAheadLoader)
        if in_step and trainer.state.fn == "fit" and _outset(trainer):
            self.stop_if_asked(trainer)

    on_validation_start = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and trainer.state.fn == "fit":
            self._position.on_validation_end()

    def stop_if_asked(self, trainer: Trainer) -> None:
        """Between steps, on every rank: save and end the run if any rank has had a signal, or has lost its data."""
        loader = trainer.val_dataloaders if trainer.validating else trainer.train_dataloader
        is_last_step = trainer.global_step == trainer.max_steps
        needs_data = isinstance(loader, LookAheadLoader) and (trainer.validating or not is_last_step)
        failure = loader.failure if needs_data else None  # type: ignore[union-attr]
        if self._stop is None or not (reason := self._stop.agreed(failure is not None)):
            return
        outset = _outset(trainer)
        can_save = outset is None or all(Ranks.of(trainer).each(lambda: outset.has_same_weights(trainer)))
        if reason != DATA_FAILED and outset:
            if outset.others_wait or not can_save:
                return
            if is_last_step:  # a finished run would never redo the task
                self._save_and_wait(trainer, interrupted=True)
                return
        if can_save:
            self._save_to_stop(trainer, interrupted=outset is not None)
        if reason == DATA_FAILED:
            Ranks.of(trainer).each(lambda: raise_if(failure))
        self._stop.exit(reason)

    def _save_to_stop(self, trainer: Trainer, interrupted: bool) -> None:
        trained, self._training = self._training and trainer.global_step > 0, False
        if trained and self._save_and_wait(trainer, interrupted) is None and trainer.is_global_zero:
            log.info(f"Stopped and saved at iteration {trainer.global_step}. Run the same command to resume.")

    def is_due(self, trainer: Trainer, iteration: int) -> bool:
        return self._owed or super().is_due(trainer, iteration)

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self._owed = _is_unstable(trainer)
        if not self._owed and iteration != self._saved:
            self._save(trainer, prune=True)
            is_one_file = not isinstance(trainer.strategy, FSDP2Strategy)  # a folder cannot be replaced atomically
            self._after_epoch = trainer.is_last_batch and is_one_file and self._position.is_ours_to_keep

    def _prepare(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Get host buffers ready while training runs, now that the optimizer's state exists."""
        assert self._saver is not None
        self._prepared = True
        trainable = [parameter for parameter in pl_module.parameters() if parameter.requires_grad]
        if not trainer.is_global_zero and not any(map(sharding.is_dtensor, trainable)):
            return
        states = [value for o in trainer.optimizers for state in o.state.values() for value in state.values()]
        sizes = [sharding.local(tensor).nbytes for tensor in trainable + states if isinstance(tensor, Tensor)]
        if callbacks_of(trainer, PowerEMA):
            sizes += [4 * sharding.local(parameter).numel() for parameter in trainable]
        if not isinstance(trainer.strategy, FSDPStrategy):  # that one gathers to the host by itself
            self._saver.prepare(sizes, trainer.strategy.root_device)

    def _save(self, trainer: Trainer, prune: bool, interrupted: bool = False) -> None:
        assert self._saver is not None
        if trainer.global_step != self._iteration:  # this callback's turn in the step has not come
            self._position.on_step_end()
        with paused(trainer, "checkpoint"), trained_weights(trainer):
            self._saver.wait()
            checkpoint = internals.dump_checkpoint(trainer)
            outset = _outset(trainer)
            self._position.add_to(checkpoint, interrupted, outset.generators if outset else None)
            self._early_stops.add_to(checkpoint)
            self._saver.save(checkpoint, trainer.global_step, prune)
        self._saved, self._prepared, self._after_epoch = trainer.global_step, True, False

    def _save_and_wait(self, trainer: Trainer, interrupted: bool = False) -> str | None:
        """Returns why the present state is not where it was asked to go, if it is not."""
        assert self._saver is not None
        if trainer.global_step != self._saved:
            self._save(trainer, not _is_unstable(trainer), interrupted)
        self._saver.wait()
        self.best_model_path = self._saver.newest or self.best_model_path
        return self._saver.failure

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        if self._after_epoch:
            self._save(trainer, prune=True)
        if failure := self._save_and_wait(trainer):
            raise RunError(f"The final state is not stored where asked. {failure}")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that had finished, but into the fallback folder, now gets its checkpoint home.
        folder, fallback = self.folders(trainer)
        source = self._io.loaded
        if not source or storage.parent(source) != fallback or not trainer.is_global_zero or not storage.exists(source):
            return
        target = storage.join(folder, storage.name(source))
        try:
            copy_checkpoint(source, target)
            find.verify(target, Ranks(alone=True))
        except Exception as error:
            raise RunError(f"Cannot write {target} ({brief(error)}). The checkpoint is kept in {source}.") from error
        self.best_model_path = target
        storage.remove(source)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._position.load(checkpoint)
            self._early_stops.load(checkpoint)
            self.best_model_path = self._io.loaded or ""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # A save's failure must not hide the first one. Other ranks would not join a save: they are in the next step.
        with suppress(Exception):
            can_save = isinstance(exception, Exception) and trainer.world_size == 1 and trainer.state.fn == "fit"
            if can_save and self._training and self._is_as_a_step_left_it(trainer) and not _is_unstable(trainer):
                self._save_to_stop(trainer, interrupted=True)
        self._training = False
        with suppress(Exception):  # a save in flight may finish
            super().on_exception(trainer, pl_module, exception)

    def _is_as_a_step_left_it(self, trainer: Trainer) -> bool:
        if outset := _outset(trainer):
            return outset.has_same_weights(trainer)
        return trainer.training and not (self._mid_step or internals.is_in_a_batch(trainer))


def _outset(trainer: Trainer) -> Outset | None:
    """Of the validation or preview that is under way, if it is one of ours."""
    return next((task.outset for task in callbacks_of(trainer, LongTask) if task.outset), None)


def _is_unstable(trainer: Trainer) -> bool:
    return any(guard.streak(trainer) for guard in callbacks_of(trainer, DivergenceGuard))
