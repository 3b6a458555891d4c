"""Every use of Lightning's and torch's private parts. The tests of internals and of positions notice a change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

RECOMPUTE_LOGGER = "torch._higher_order_ops.wrap"  # warns about every compiled selective recomputation


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def cluster_environment(trainer: Trainer) -> Any:
    """Single-device strategies have no attribute for it, even under SLURM."""
    return trainer._accelerator_connector.cluster_environment


def saves_fsdp1_shards(strategy: Strategy) -> bool:
    return isinstance(strategy, FSDPStrategy) and strategy._state_dict_type == "sharded"


def run_validation(trainer: Trainer) -> None:
    """Run the validation loop from inside a training hook."""
    connector, stage = trainer._logger_connector, trainer.state.stage
    position, epoch_loop = connector._first_loop_iter, trainer.fit_loop.epoch_loop
    loop, logging_step = epoch_loop.val_loop, epoch_loop._batches_that_stepped
    epoch_loop._batches_that_stepped = trainer.global_step  # what the module logs joins this iteration's row
    loop.restarting = False  # or, after a resume, it would skip the batches of the last finished validation
    trainer.validating = True
    loop.run()
    trainer.state.stage = stage
    connector._first_loop_iter, epoch_loop._batches_that_stepped = position, logging_step


def stop_at_step(trainer: Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop.max_steps = step if loop.max_steps == -1 else min(step, loop.max_steps)


def continue_endless_epoch(trainer: Trainer) -> None:
    """Put the loop at the start of an accumulation window of epoch 0, whatever layout or exit came before."""
    loop = trainer.fit_loop
    loop.epoch_progress.reset()
    progress = loop.epoch_loop.batch_progress
    progress.reset()
    progress.increment_by(trainer.global_step * trainer.accumulate_grad_batches)
    loop.epoch_loop._batches_that_stepped = trainer.global_step


def set_epoch(trainer: Trainer, epoch: int) -> None:
    """What `trainer.current_epoch` says, and with it Lightning's own rows and file names."""
    trainer.fit_loop.epoch_progress.current.completed = epoch


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def batches_read(fit_loop_state: dict[str, Any]) -> int:
    return fit_loop_state["epoch_loop.batch_progress"]["current"]["ready"]


def without_unstarted_epoch(fit_loop_state: dict[str, Any]) -> dict[str, Any]:
    """A state taken in `on_train_epoch_start`, as it was when the epoch before had just ended."""
    progress = {
        kind: {**counts, "ready": counts["started"]} for kind, counts in fit_loop_state["epoch_progress"].items()
    }
    return {**fit_loop_state, "epoch_progress": progress}


def begin_next_epoch(trainer: Trainer) -> None:
    """After a resume from an epoch's end, start the next as an unbroken run would: with its hooks and a new shuffle."""
    loop = trainer.fit_loop.epoch_loop
    if loop.restarted_on_train_batch_end:
        loop.batch_progress.increment_completed()
        loop._batches_that_stepped += 1
    for each in (trainer.fit_loop, loop, loop.val_loop):
        each.on_iteration_done()  # forgets that there was a restart


def reopen_epoch(trainer: Trainer) -> Iterator[Any]:
    """After a resume inside an epoch, start its loaders anew. Training goes on with what is left in the iterator."""
    loop: Any = trainer.fit_loop
    for loader in training_loaders(trainer):
        _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
    loop._restarting = False  # or a plateau schedule would miss this epoch's end
    return iter(loop._data_fetcher).iterator


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. Every rank must call it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


@contextmanager
def without_lightning_signal_handlers(trainer: Trainer) -> Iterator[None]:
    """Lightning's handlers run collectives in the middle of a step, which hangs when one rank is signalled."""
    connector: Any = trainer._signal_connector
    connector.register_signal_handlers = tuple  # does nothing, and can be pickled
    try:
        yield
    finally:
        vars(connector).pop("register_signal_handlers", None)


def unscale_once(scaler: Any, optimizer: Optimizer) -> None:
    """Unscale the gradients unless that is done. Lightning leaves them scaled for fused optimizers."""
    if scaler.is_enabled() and scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
        scaler.unscale_(optimizer)


def lerp_all(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(targets, sources, weight)


def leave_out_anonymous(logger: Any) -> None:
    """Lightning's W&B logger passes `anonymous=None`, which W&B warns about."""
    logger._wandb_init.pop("anonymous", None)


def record_allocations(max_entries: int | None) -> None:
    """Start the CUDA allocator's history, or with None stop it."""
    if max_entries is None:
        torch.cuda.memory._record_memory_history(enabled=None)
    else:
        torch.cuda.memory._record_memory_history(max_entries=max_entries, stacks="python")


def allocation_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
