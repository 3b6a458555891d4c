"""Resuming the random generators, and an ordinary loader, where a checkpoint left them.

Lightning keeps counting an epoch's batches on resume, but reads them from the top of a newly shuffled loader. Here the
epoch is shuffled again from the generators that it began with, and its trained batches are passed over.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_cosmos import internals
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import log

_RNG_KEY = "cosmos_rng_states"
_EPOCH_KEY = "cosmos_epoch_position"


class Position:
    """One `fit`'s place in its data."""

    def __init__(self, trainer: Trainer, follows_loader: bool, while_skipping: Callable[[], None]) -> None:
        self._trainer, self._follows_loader, self._while_skipping = trainer, follows_loader, while_skipping
        self._loaded_rng: dict[str, Any] | None = None
        self._loaded_epoch: dict[str, Any] | None = None  # until it is resumed, or found not to fit this loader
        # A loader with workers shuffles as it opens, and one without at its first batch.
        self._epoch_rng: dict[str, dict[str, Any]] = {}
        self._between_epochs = False
        self._epoch_closed = False
        self._at_step_end: dict[str, Any] | None = None
        self._cut_short: dict[str, Any] | None = None  # the state before Lightning closed an epoch at a limit

    @property
    def is_ours_to_keep(self) -> bool:
        """Not for an endless loader, nor for one with a state of its own, or its data module's."""
        return self._follows_loader and 0 < self._trainer.num_training_batches < math.inf and not self._has_own_state

    @functools.cached_property
    def _has_own_state(self) -> bool:
        datamodule, loaders = self._trainer.datamodule, internals.training_loaders(self._trainer)  # type: ignore[attr-defined]
        return any(hasattr(loader, "load_state_dict") for loader in loaders) or bool(
            datamodule and datamodule.state_dict()
        )

    # Following the run

    def before_epoch(self) -> None:
        if self._loaded_epoch and not self._loaded_epoch["done"]:
            self._loaded_epoch = None
            self._restore_generators()

    def before_loader_opens(self) -> None:
        self._epoch_rng["opened"] = self._capture()

    def before_first_batch(self) -> None:
        self._epoch_rng["first_batch"] = self._capture()
        if (epoch := self._loaded_epoch) is not None:
            self._loaded_epoch = None
            self._replay(epoch)

    def on_batch_start(self) -> None:
        self._between_epochs, self._epoch_closed, self._cut_short = False, False, None
        self._restore_generators()  # if not yet, then only now, because opening a loader draws a number

    def on_step_end(self) -> None:
        trainer = self._trainer
        self._between_epochs = trainer.is_last_batch
        stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        self._at_step_end = self._now() if self.is_ours_to_keep else None
        if stops and not self._between_epochs:
            self._cut_short = self._at_step_end

    def on_validation_end(self) -> None:
        if self._at_step_end is not None and self._cut_short is None:
            self._at_step_end["rng"] = self._capture()

    def on_epoch_end(self) -> None:
        self._between_epochs = self._cut_short is None  # also if a validation or the module ended it early
        self._epoch_closed = True

    def _capture(self) -> dict[str, Any]:
        return rng_state(self._trainer.strategy.root_device)

    def _now(self) -> dict[str, Any]:
        trainer = self._trainer
        done = 0 if self._between_epochs else internals.batches_fetched(trainer)
        loop = trainer.fit_loop.state_dict()  # a copy
        return {"epoch": trainer.current_epoch, "done": done, "loop": loop, "rng": self._capture()}

    # Checkpoints

    def add_to(self, checkpoint: dict[str, Any], interrupted: bool, generators: dict[str, Any] | None) -> None:
        """Every rank must call it. `interrupted` stores the last step's end, in place of whatever has begun since.

        `generators` are those from before a task of that step which is to be done again.
        """
        trainer, ranks = self._trainer, Ranks.of(self._trainer)
        if not self.is_ours_to_keep:
            checkpoint[_RNG_KEY] = ranks.each(lambda: generators or self._capture())
            return
        state = (self._at_step_end if interrupted else self._cut_short) or self._now()
        checkpoint["epoch"], checkpoint["loops"]["fit_loop"] = state["epoch"], state["loop"]
        checkpoint[_RNG_KEY] = ranks.each(lambda: generators or state["rng"])
        scalars = {key: torch.as_tensor(value) for key, value in trainer.callback_metrics.items()}
        checkpoint[_EPOCH_KEY] = {
            "length": trainer.num_training_batches,
            "done": state["done"],
            "batch_finished": generators is None if interrupted else self._epoch_closed,
            "rng_states": ranks.each(lambda: self._epoch_rng),
            # A plateau schedule reads these at the epoch's end, and no validation may come before that.
            "metrics": {key: value.item() for key, value in scalars.items() if value.numel() == 1},
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get(_RNG_KEY, [])
        if len(states) == self._trainer.world_size:
            self._loaded_rng, self._loaded_epoch = states[self._trainer.global_rank], checkpoint.get(_EPOCH_KEY)

    def take_over_resume(self) -> bool:
        """Called as training starts. False if the loader's position is left to Lightning."""
        trainer, epoch = self._trainer, self._loaded_epoch
        if not epoch or not self.is_ours_to_keep or (epoch["done"] and epoch["length"] != trainer.num_training_batches):
            self._loaded_epoch = None
            self._warn_of_restart()
            return False
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in epoch["metrics"].items()})
        if not epoch["done"]:
            internals.begin_next_epoch(trainer)
        return True

    @contextmanager
    def loaded_generators(self) -> Iterator[None]:
        """Inside, numbers are drawn from the checkpoint's generators, and training will go on from where they end."""
        if self._loaded_rng is None:
            yield
            return
        present, device = self._capture(), self._trainer.strategy.root_device
        set_rng_state(self._loaded_rng, device)
        yield
        self._loaded_rng = self._capture()
        set_rng_state(present, device)

    def _warn_of_restart(self) -> None:
        trainer, trained = self._trainer, internals.batches_trained(self._trainer)
        if (
            trainer.ckpt_path
            and trained
            and self._follows_loader
            and not self._has_own_state
            and trainer.is_global_zero
        ):
            log.warning(
                f"the training loader starts again at its first item, so this epoch's first {trained} batch(es) may be "
                "trained on twice. To resume exactly, give the loader `state_dict` and `load_state_dict`, or a length "
                "that stays the same, on the same number of ranks."
            )

    def _replay(self, epoch: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer.is_global_zero:
            log.info(f"Reading past the {epoch['done']} batch(es) of this epoch that are trained already")
        self._epoch_rng = dict(epoch["rng_states"][trainer.global_rank])
        set_rng_state(self._epoch_rng["opened"], trainer.strategy.root_device)
        batches = internals.reopen_epoch(trainer, epoch["done"])
        set_rng_state(self._epoch_rng["first_batch"], trainer.strategy.root_device)
        for _ in range(epoch["done"]):
            next(batches, None)  # not a `for` over it, which would shuffle once more
            self._while_skipping()
        self._restore_generators()
        if not epoch["batch_finished"]:
            internals.finish_restored_batch(trainer)

    def _restore_generators(self) -> None:
        if self._loaded_rng is not None:
            set_rng_state(self._loaded_rng, self._trainer.strategy.root_device)
            self._loaded_rng = None


def rng_state(device: torch.device) -> dict[str, Any]:
    """The global generators, as data that a weights-only load accepts."""
    name, keys, *rest = cast(tuple, np.random.get_state())
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (name, keys.tolist(), *rest)}
    return {**state, "cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"].clone())
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)
