import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_cosmos import internals
from lightning_cosmos.callbacks.every_n import ScopedCallback, callbacks_of
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.strategy import FSDP2Strategy


class PowerEMA(ScopedCallback):
    """Keep a power-function EMA of the trainable weights (Karras et al. 2024), and validate and test with it.

    The EMA is float32, sharded like the model, and stored in checkpoints under `ema_state_dict`.

    Args:
        rate: The relative width of the averaging profile, below 0.2886.
        iteration_shift: Added to the iteration, to average as slowly as a run that is already that old.
        modules: Average only these submodules, such as `["generator"]`. By default all.

    Example::

        ema = PowerEMA()
        Trainer(callbacks=[ema]).fit(model, loader)
        with ema.applied(model):
            model(x)
    """

    def __init__(self, rate: float = 0.1, iteration_shift: int = 0, *, modules: Sequence[str] | None = None) -> None:
        super().__init__()
        require(0 < rate < 12**-0.5, f"PowerEMA: rate is {rate}; use a value between 0 and 0.2886.")
        self.rate = rate
        self.iteration_shift = iteration_shift
        self.modules = [modules] if isinstance(modules, str) else list(modules or ())
        roots = np.roots([1, 7, 16 - rate**-2, 12 - rate**-2])
        self.gamma = float(roots.real.max())
        self._average: dict[str, Tensor] = {}  # this rank's parts
        self._loaded: dict[str, Any] | None = None  # whole tensors from a checkpoint, until the model is placed
        self._iteration = 0
        self._applied: ExitStack | None = None  # while the module has the average, this undoes it
        self._backup: dict[str, Tensor] = {}  # the trained weights that could not trade places with it
        self._key = EMA_KEY
        self._applies = True
        self._averaged_module = 0
        self._saw_checkpoint = False

    @property
    def is_applied(self) -> bool:
        """Whether the module has the EMA weights at this moment."""
        return self._applied is not None and bool(self._average)

    def beta(self, iteration: int) -> float:
        """The decay for the update with this zero-based number."""
        i = iteration + self.iteration_shift
        return 0.0 if i < 1 else (1 - 1 / (i + 1)) ** (self.gamma + 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Of several averages, the first is the one that is used; the others are only stored.
        index = callbacks_of(trainer, PowerEMA).index(self)
        self._key, self._applies = (f"{EMA_KEY}_{index}", False) if index else (EMA_KEY, True)
        new_run = stage == "fit" and (trainer.global_step == 0 or trainer.global_step != self._iteration)
        if new_run or self._averaged_module != id(pl_module):
            self._average = {}
        self._averaged_module, self._saw_checkpoint = id(pl_module), False
        self.resources.callback(self._restore)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._average, self._loaded = {}, checkpoint.get(self._key)
        self._saw_checkpoint = True
        if trainer.state.fn == "fit":
            self._iteration = checkpoint.get("global_step", self._iteration)

    def _adopt_loaded(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path and not self._saw_checkpoint:  # Lightning shows callbacks no weights-only checkpoint
            self._average, self._saw_checkpoint = {}, True
        if (loaded := self._loaded) is None:
            return
        self._loaded = None
        group = sharding.flat_shard_group(trainer.model)
        unused = {_uncompiled(name): tensor for name, tensor in loaded.items()}
        for name, parameter in self._averaged(pl_module).items():
            if (tensor := unused.pop(_uncompiled(name), None)) is not None:
                part = sharding.local_part(tensor, parameter)
                if group is not None:
                    start = sum(Ranks(group).each(parameter.numel)[: group.rank()])
                    part = part.flatten()[start : start + parameter.numel()]
                self._average[name] = _master(part.reshape(sharding.local(parameter).shape).to(parameter.device))
        if unused and trainer.is_global_zero:
            log.warning(
                f"PowerEMA averages no weight named {listed(unused, 3)}, so the stored EMA of those is not used."
            )

    def _averaged(self, module: nn.Module) -> dict[str, nn.Parameter]:
        parameters = _parameters(module)
        if not self.modules:
            return parameters
        chosen: dict[str, nn.Parameter] = {}
        for part in self.modules:
            names = [name for name in parameters if f"{_uncompiled(name)}.".startswith(f"{part}.")]
            children = listed([name for name, _ in module.named_children()])
            require(names, f"PowerEMA: modules names {part!r}, which has no weights. This model has {children}.")
            chosen |= {name: parameters[name] for name in names}
        return chosen

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt_loaded(trainer, pl_module)
        self._iteration = trainer.global_step

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded is not None:  # the run had finished already, so training never started
            self.on_train_start(trainer, pl_module)

    def _catch_up(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Called by every hook that reads the average, so that the order of callbacks does not matter."""
        self._adopt_loaded(trainer, pl_module)
        if trainer.state.fn != "fit" or trainer.global_step <= self._iteration or trainer.sanity_checking:
            return
        beta = float(np.prod([self.beta(i) for i in range(self._iteration, trainer.global_step)]))
        self._iteration = trainer.global_step
        averages, weights = [], []
        for name, parameter in self._averaged(pl_module).items():
            if parameter.requires_grad or name in self._average:
                weight = sharding.local(parameter)
                if name not in self._average:
                    self._average[name] = _master(weight)
                    continue
                average = self._average[name] = self._average[name].to(weight.device)
                if average.dtype == weight.dtype:
                    averages.append(average)
                    weights.append(weight)
                else:
                    average.lerp_(weight.to(average.dtype), 1 - beta)
        if averages:
            internals.lerp_all(averages, weights, 1 - beta)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._catch_up(trainer, pl_module)

    def _apply(self, module: nn.Module, asked_for: bool = False) -> None:
        if self._applied is not None:
            return
        self._applied = ExitStack()
        self._swap_in(module)
        self._applied.callback(self._swap_out, module)
        if isinstance(module, LightningModule) and (trainer := internals.attached_trainer(module)):
            save = functools.partial(self._save, trainer.save_checkpoint, module, asked_for)
            self._applied.enter_context(patch.object(trainer, "save_checkpoint", save))

    def _restore(self) -> None:
        if (applied := self._applied) is not None:
            self._applied = None
            applied.close()

    def _swap_in(self, module: nn.Module) -> None:
        for name, weight, average in self._pairs(module):
            if weight.dtype == average.dtype:  # trading places needs no third copy of the model
                _swap(weight, average)
            else:
                self._backup[name] = weight.clone()
                weight.copy_(average)

    def _swap_out(self, module: nn.Module) -> None:
        for name, weight, average in self._pairs(module):
            if name in self._backup:
                weight.copy_(self._backup.pop(name))
            else:
                _swap(weight, average)

    def _save(
        self,
        save: Callable[..., None],
        module: nn.Module,
        asked_for: bool,
        filepath: Any,
        weights_only: bool | None = None,
        storage_options: Any = None,
    ) -> None:
        """No hook comes before Lightning collects the weights, and none at all for a weights-only checkpoint."""
        with nullcontext() if weights_only and asked_for else self.suspended(module):
            save(filepath, weights_only, storage_options)

    @contextmanager
    def suspended(self, module: nn.Module) -> Iterator[None]:
        """Inside, the module has its trained weights, also during validation."""
        with ExitStack() as stack:
            if self._applied is not None:
                self._swap_out(module)
                stack.callback(self._swap_in, module)
            yield

    def _pairs(self, module: nn.Module) -> list[tuple[str, Tensor, Tensor]]:
        sharding.reshard(module)
        parameters = _parameters(module).items()
        return [(name, sharding.local(p), self._average[name]) for name, p in parameters if name in self._average]

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        """Inside, the module has the EMA weights."""
        if not self._average:
            log.warning("PowerEMA has no EMA weights in this process, so the module keeps its own weights.")
        outermost = self._applied is None
        self._apply(module, asked_for=True)
        try:
            yield
        finally:
            if outermost:
                self._restore()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._catch_up(trainer, pl_module)
            if self._applies:
                self._apply(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._catch_up(trainer, pl_module)
        group = sharding.flat_shard_group(trainer.model)
        keep_sharded = isinstance(trainer.strategy, FSDP2Strategy)
        state: dict[str, Any] = {}
        for name, parameter in _parameters(pl_module).items():
            if name not in self._average:
                continue
            tensor: Any = sharding.shard_like(self._average[name], parameter)
            if group is not None:
                tensor = torch.cat([part.flatten() for part in Ranks(group).each(tensor.cpu)])
                tensor = tensor.reshape(getattr(checkpoint["state_dict"].get(name), "shape", -1))
            elif sharding.is_dtensor(tensor) and not keep_sharded:
                tensor = tensor.full_tensor().cpu()
            state[name] = tensor
        if state:
            checkpoint[self._key] = state
        if any(name != _uncompiled(name) for name in state):
            _after_own_hook(pl_module, lambda: _follow_renaming(checkpoint, self._key))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_applied": None}


def averaged_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """Apply the trainer's average, if it keeps one."""
    if not (averages := callbacks_of(trainer, PowerEMA)):
        return nullcontext()
    averages[0]._catch_up(trainer, trainer.lightning_module)
    if trainer.state.fn == "fit" and trainer.global_step == 0 and not averages[0]._average:  # there is none to miss
        return nullcontext()
    return averages[0].applied(trainer.lightning_module)


def trained_weights(trainer: Trainer) -> AbstractContextManager[None]:
    """Undo that for a moment, if it is applied."""
    averages = callbacks_of(trainer, PowerEMA)
    return averages[0].suspended(trainer.lightning_module) if averages else nullcontext()


def _parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name.replace("_fsdp_wrapped_module.", ""): parameter for name, parameter in module.named_parameters()}


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _after_own_hook(module: LightningModule, then: Callable[[], None]) -> None:
    """Once, after the module's `on_save_checkpoint`, which Lightning calls last of all."""

    def hook(checkpoint: dict[str, Any]) -> None:
        patched.stop()
        module.on_save_checkpoint(checkpoint)
        then()

    patched = patch.object(module, "on_save_checkpoint", hook)
    patched.start()


def _follow_renaming(checkpoint: dict[str, Any], key: str) -> None:
    """A module may drop `torch.compile`'s prefix from its keys. The average must load wherever they do."""
    names = {_uncompiled(name): name for name in checkpoint.get("state_dict", ())}
    if key in checkpoint:
        checkpoint[key] = {names.get(_uncompiled(name), name): tensor for name, tensor in checkpoint[key].items()}


def _master(weight: Tensor) -> Tensor:
    with torch.inference_mode(False):  # it may be made in `validate` and updated in a later `fit`
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)


def _swap(first: Tensor, second: Tensor) -> None:
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)
