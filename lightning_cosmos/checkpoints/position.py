"""Resuming the random generators, and an ordinary loader, where a checkpoint left them.

Lightning keeps counting an epoch's batches on resume, but reads them from the top of a newly shuffled loader. Here the
epoch is shuffled again from the generators that it began with, and its trained batches are passed over.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_cosmos import internals
from lightning_cosmos.checkpoints import rng
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.console import log

_RNG_KEY = "cosmos_rng_states"
_EPOCH_KEY = "cosmos_epoch_position"


class Position:
    def __init__(self, follows_loader: bool) -> None:
        self.follows_loader = follows_loader
        self._loaded_rng: dict[str, Any] | None = None
        self._loaded_epoch: dict[str, Any] | None = None
        self._epoch_rng: dict[str, Any] | None = None  # as it was before this epoch's shuffle
        self._between_epochs = False
        self._cut_short: dict[str, Any] | None = None  # the state before Lightning closed an epoch at `max_steps`

    def is_ours_to_keep(self, trainer: Trainer) -> bool:
        """Not for an endless loader, nor for one with a state of its own, or its data module's."""
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        return (
            self.follows_loader
            and 0 < trainer.num_training_batches < math.inf
            and not any(hasattr(loader, "load_state_dict") for loader in internals.training_loaders(trainer))
            and not (datamodule is not None and datamodule.state_dict())
        )

    # Following the run

    def on_fit_start(self, trainer: Trainer) -> None:
        self._epoch_rng = _capture(trainer)  # the first epoch's loader starts before any later hook

    def on_epoch_start(self, trainer: Trainer) -> None:
        if self._between_epochs:
            self.restore_generators(trainer)
        if trainer.current_epoch > 0:
            self._epoch_rng = _capture(trainer)

    def on_batch_start(self, trainer: Trainer) -> None:
        self._between_epochs, self._cut_short = False, None
        self.restore_generators(trainer)  # if not yet, then only now, because starting a loader draws a number

    def on_step_end(self, trainer: Trainer) -> None:
        self._between_epochs = trainer.is_last_batch
        stops = trainer.should_stop or trainer.global_step == trainer.max_steps
        if stops and not self._between_epochs and self.is_ours_to_keep(trainer):
            self._cut_short = copy.deepcopy(self._now(trainer))

    def on_epoch_end(self) -> None:
        self._between_epochs = self._cut_short is None  # also if a validation or the module ended it early

    def _now(self, trainer: Trainer) -> dict[str, Any]:
        return {"epoch": trainer.current_epoch, "loop": trainer.fit_loop.state_dict(), "rng": _capture(trainer)}

    # Checkpoints

    def add_to(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        """Every rank must call it."""
        ranks, state = Ranks.of(trainer), self._cut_short or self._now(trainer)
        checkpoint[_RNG_KEY] = ranks.each(lambda: state["rng"])
        if self.is_ours_to_keep(trainer):
            checkpoint["epoch"] = state["epoch"]
            checkpoint["loops"]["fit_loop"] = internals.without_unstarted_epoch(state["loop"])
            checkpoint[_EPOCH_KEY] = {
                "length": trainer.num_training_batches,
                "done": 0 if self._between_epochs else internals.batches_read(state["loop"]),
                "rng_states": ranks.each(lambda: self._epoch_rng),
            }

    def load(self, checkpoint: dict[str, Any], trainer: Trainer) -> None:
        states = checkpoint.get(_RNG_KEY, [])
        same_ranks = len(states) == trainer.world_size
        self._loaded_rng = states[trainer.global_rank] if same_ranks else None
        self._loaded_epoch = checkpoint.get(_EPOCH_KEY) if same_ranks else None

    def restore_generators(self, trainer: Trainer) -> None:
        if self._loaded_rng is not None:
            rng.restore(self._loaded_rng, trainer.strategy.root_device)
            self._loaded_rng = None

    def restore_loader(self, trainer: Trainer, after_each_batch: Callable[[], None]) -> bool:
        """Whether it did."""
        epoch, self._loaded_epoch = self._loaded_epoch, None
        if epoch is None or epoch["length"] != trainer.num_training_batches or not self.is_ours_to_keep(trainer):
            return False
        if not epoch["done"]:
            internals.begin_next_epoch(trainer)
            self._between_epochs = True
            return True
        if trainer.is_global_zero:
            log.info(f"Reading past the {epoch['done']} batch(es) of this epoch that are trained already")
        self._epoch_rng = began_with = epoch["rng_states"][trainer.global_rank]
        rng.restore(began_with, trainer.strategy.root_device)
        batches = internals.reopen_epoch(trainer)
        for _ in range(epoch["done"]):
            next(batches, None)  # not a `for` over it, which would shuffle once more
            after_each_batch()
        self.restore_generators(trainer)
        return True


def _capture(trainer: Trainer) -> dict[str, Any]:
    return rng.capture(trainer.strategy.root_device)
