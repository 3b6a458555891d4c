"""Every use of Lightning's and torch's private parts. The tests of internals and of positions notice a change."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

if TYPE_CHECKING:  # `networks` uses this module, and imports no Lightning
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import Strategy

PICKLED_STORAGE, PICKLED_TENSOR = "torch.storage._load_from_bytes", "torch._utils._rebuild_tensor_v2"
RECOMPUTE_LOGGER = "torch._higher_order_ops.wrap"  # warns about every compiled selective recomputation


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def chose_hyperparameters(module: LightningModule) -> bool:
    return hasattr(module, "_hparams_name")


def cluster_environment(trainer: Trainer) -> Any:
    """Single-device strategies have no attribute for it, even under SLURM."""
    return trainer._accelerator_connector.cluster_environment


def saves_fsdp1_shards(strategy: Strategy) -> bool:
    return getattr(strategy, "_state_dict_type", None) == "sharded"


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


def validation_veto(trainer: Trainer, veto: Callable[[], bool]) -> Any:
    """Inside, Lightning asks before it starts a validation of its own during `fit`."""
    loop = trainer.fit_loop.epoch_loop
    is_due = loop._should_check_val_fx
    return patch.object(loop, "_should_check_val_fx", lambda fetcher: is_due(fetcher) and not veto())


def evaluation_batch(trainer: Trainer) -> int:
    """The present validation or test batch's number, counted over all loaders."""
    return trainer._evaluation_loop.batch_progress.current.ready - 1


def is_in_a_batch(trainer: Trainer) -> bool:
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.ready != progress.completed


def batches_trained(trainer: Trainer) -> int:
    """Of the present epoch, while it has more."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return 0 if progress.is_last_batch else progress.current.ready


@contextmanager
def self_log_at_global_step(trainer: Trainer) -> Iterator[None]:
    """Lightning numbers the rows of `self.log` by batches that stepped, from 0. This gives them `global_step`."""
    connector, loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    log_metrics = connector.log_metrics

    def renumbered(*args: Any, **kwargs: Any) -> None:
        # `global_step` stays 0 in a module that steps its raw optimizers.
        with patch.object(loop, "_batches_that_stepped", trainer.global_step or loop._batches_that_stepped):
            log_metrics(*args, **kwargs)

    is_done = "log_metrics" in vars(connector)
    with nullcontext() if is_done else patch.object(connector, "log_metrics", renumbered):
        yield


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


def batches_fetched(trainer: Trainer) -> int:
    fetcher = trainer.fit_loop._data_fetcher
    return 0 if fetcher is None else fetcher.fetched


@contextmanager
def epoch_hooks(
    trainer: Trainer,
    before_epoch: Callable[[], None],
    before_loader_opens: Callable[[], None],
    before_first_batch: Callable[[], None],
) -> Iterator[None]:
    """Three moments that Lightning has no hook for. No user code runs between these and what they precede."""
    loop: Any = trainer.fit_loop
    start_epoch, load_states = loop.on_advance_start, loop._load_combined_loader_states
    start_batches = loop.epoch_loop.on_run_start

    def on_advance_start() -> None:
        before_epoch()
        start_epoch()

    def on_new_loader() -> None:
        load_states()
        before_loader_opens()

    def on_run_start(fetcher: Any) -> None:
        if trainer.current_epoch > 0 and not loop.is_resuming and not loop.epoch_loop.restarting:
            before_loader_opens()
        start_batches(fetcher)
        before_first_batch()

    with (
        patch.multiple(loop, on_advance_start=on_advance_start, _load_combined_loader_states=on_new_loader),
        patch.object(loop.epoch_loop, "on_run_start", on_run_start),
    ):
        yield


def begin_next_epoch(trainer: Trainer) -> None:
    """After a resume from an epoch's end, start the next as an unbroken run would: with its hooks and a new shuffle."""
    loop = trainer.fit_loop.epoch_loop
    if loop.restarted_on_train_batch_end:
        loop.batch_progress.increment_completed()
        loop._batches_that_stepped += 1
    if (every := trainer.reload_dataloaders_every_n_epochs) and trainer.current_epoch % every == 0:  # type: ignore[attr-defined]
        trainer.fit_loop._last_train_dl_reload_epoch = float("-inf")
    for each in (trainer.fit_loop, loop, loop.val_loop):
        each.on_iteration_done()  # forgets that there was a restart


def reopen_epoch(trainer: Trainer, fetched: int) -> Iterator[Any]:
    """After a resume inside an epoch, open its loaders anew. The caller takes `fetched` batches, training the rest."""
    loop: Any = trainer.fit_loop
    loop._restarting = False  # or a plateau schedule would miss this epoch's end
    loop.epoch_loop.on_iteration_done()  # or it would open a validation loader, which draws a number
    fetcher = iter(loop._data_fetcher)
    fetcher.fetched = fetched
    return fetcher.iterator


def finish_restored_batch(trainer: Trainer) -> None:
    """What follows `on_train_batch_end`, and a resume leaves out: a validation that is due, and plateau schedules."""
    loop: Any = trainer.fit_loop.epoch_loop
    counted = loop._batches_that_stepped
    loop._batches_that_stepped, loop.val_loop.restarting = counted - 1, False
    loop.on_advance_end(trainer.fit_loop._data_fetcher)
    loop._batches_that_stepped = counted


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write. Every rank must call it."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def without_lightning_signal_handlers(trainer: Trainer) -> Any:
    """Lightning's handlers run collectives in the middle of a step, which hangs when one rank is signalled."""
    return patch.object(trainer._signal_connector, "register_signal_handlers", tuple)  # it can be pickled


def unscale_once(scaler: Any, optimizer: Optimizer) -> None:
    """Unscale the gradients unless that is done. Lightning leaves them scaled for fused optimizers."""
    if scaler.is_enabled() and scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
        scaler.unscale_(optimizer)


def is_accumulating(trainer: Trainer) -> bool:
    """Whether another micro-batch follows this one before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def micro_batch(trainer: Trainer) -> int:
    """The present training batch's place in its update."""
    return trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches


def backward_fills_all_gradients() -> bool:
    """Inside a backward pass. It does not in `torch.autograd.grad`, nor in `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def times_written(tensor: Tensor) -> int:
    """Writes through `.data` are not counted, nor any in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


def is_compiled(module: nn.Module) -> bool:
    """By its own `compile()`."""
    return module._compiled_call_impl is not None


@contextmanager
def compiler_settings(variants: int, cache_tag: str) -> Iterator[None]:
    """Allow so many compilations of one function, and let the cache keep graphs with our own autograd functions."""
    limits = ("recompile_limit", "accumulated_recompile_limit")
    with (
        torch._dynamo.config.patch({name: max(variants, getattr(torch._dynamo.config, name)) for name in limits}),
        torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
        torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + cache_tag),  # type: ignore[attr-defined]
    ):
        yield


def default_compiler_cache() -> str:
    """torch writes it to the environment when it first looks, where it passes for a user's choice."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def parts_of(module: nn.Module) -> list[nn.Module]:
    """As `modules()`, in under half the time, which counts when a policy acts. A shared part repeats."""
    parts = [module]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
    return parts


def weights_of(module: nn.Module) -> list[nn.Parameter]:
    """Likewise for `parameters()`."""
    return [weight for part in parts_of(module) for weight in part._parameters.values() if weight is not None]


def has_hooks(module: nn.Module) -> bool:
    return any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks
        for part in parts_of(module)
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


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


def attention_and_log_sums(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Of (B, tokens, heads, E), on a GPU by cuDNN. With the log of each softmax's divisor, (B, heads, tokens)."""
    heads = [each.transpose(1, 2) for each in (q, k, v)]
    if q.is_cpu:
        out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads)
    else:
        out, log_sums = torch.ops.aten._scaled_dot_product_cudnn_attention(*heads, None, True)[:2]
    return out.transpose(1, 2).contiguous(), log_sums.reshape(out.shape[:3]).contiguous()


def attention_gradients(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor) -> list[Tensor]:
    """Those of `q`, `k` and `v`. `out` and `log_sums` may be those of an attention over more keys than these."""
    heads, aten = [each.transpose(1, 2) for each in (d_out, q, k, v, out)], torch.ops.aten
    if q.is_cpu:
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(*heads, log_sums, 0.0, False)
    else:
        unused = q.new_empty((), dtype=torch.long)  # dropout's seed and offset
        rest = (unused, unused, None, None, None, q.shape[1], k.shape[1], 0.0, False)
        gradients = aten._scaled_dot_product_cudnn_attention_backward(*heads, log_sums[..., None], *rest)
    return [each.transpose(1, 2).contiguous() for each in gradients]
