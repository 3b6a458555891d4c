import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks.every_n import callbacks_of
from lightning_cosmos.callbacks.loss_spread import LossSpread
from lightning_cosmos.callbacks.window import Total, Window, WindowedCallback, as_scalar, combine, emit
from lightning_cosmos.errors import log, require
from lightning_cosmos.parallel import sharding
from lightning_cosmos.storage import uploads

_MODALITIES = ("image", "video", "other")
_BY_BUCKET = "bucket_loss/"
_NUMBERS = (Tensor, float, int, np.number)
_MAX_REPORTS = 10  # lines about non-finite losses, a window and rank


class LossRecord(WindowedCallback):
    """Record image, video and overall losses as means over all samples on all ranks, and the validation loss.

    A NaN or infinite loss stays out of the means; it is counted and reported. Steps must return their loss, as a
    tensor or as a dict with `loss`. Every other scalar in the dict is recorded too, over the batches that have it.
    Batches that name their `sample_bucket` also give a loss for each bucket.

    Args:
        logging_iter_multiplier: The window, in multiples of `trainer.log_every_n_steps`. Above 1 the prefix `train`
            becomes `train@10` and so on.
        save_dir: A path or URL that also gets rows as JSON files.
        save_every_log_n: Windows between those files.
        acc_freq: Also log the mean of every so many micro-batches, as `train/micro_loss_<number in its update>`.
        modality_fn: Gives a batch's modality: "image", "video" or None.
        batch_size_fn: Gives a batch's number of samples, if that is not the length of its first tensor.

    Example::

        Trainer(callbacks=[LossRecord(), LossRecord(10)])
    """

    def __init__(
        self,
        logging_iter_multiplier: int = 1,
        *,
        save_dir: str | None = None,
        save_every_log_n: int = 1,
        acc_freq: int | None = None,
        modality_fn: contracts.ModalityFn | None = None,
        batch_size_fn: contracts.BatchSizeFn | None = None,
    ) -> None:
        super().__init__(None)
        positive = {"logging_iter_multiplier": logging_iter_multiplier, "save_every_log_n": save_every_log_n}
        for name, value in {**positive, "acc_freq": 1 if acc_freq is None else acc_freq}.items():
            require(value >= 1, f"LossRecord: {name} is {value}; use a positive whole number.")
        self.logging_iter_multiplier = logging_iter_multiplier
        self.save_dir = save_dir
        self.save_every_log_n = save_every_log_n
        self.acc_freq = acc_freq
        self.modality_fn = modality_fn
        self.batch_size_fn = batch_size_fn or contracts.batch_size
        self._tag = "" if logging_iter_multiplier == 1 else f"@{logging_iter_multiplier}"
        self._validation = Window()
        self._spread = LossSpread()
        self._micro = Window()
        self._leads = True

    @property
    def state_key(self) -> str:
        return f"LossRecord{self._tag}"

    def interval(self, trainer: Trainer) -> int:
        return super().interval(trainer) * self.logging_iter_multiplier

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Of several records, the one with the shortest window validates and warns for all.
        records = callbacks_of(trainer, LossRecord)
        self._leads = min(records, key=lambda record: record.logging_iter_multiplier) is self
        if stage != TrainerFn.FITTING:
            self._iteration = trainer.global_step  # a loaded checkpoint replaces it

    def _add(self, window: Window, module: LightningModule, outputs: Any, batch: Any, size: int, scale: int) -> None:
        modality = contracts.batch_modality(batch, module, self.modality_fn) or "other"
        for key, output in outputs.items() if isinstance(outputs, Mapping) else [("loss", outputs)]:
            value, samples = output if isinstance(output, contracts.Mean) else (output, size)
            if key not in ("loss", "edm_loss") and isinstance(value, Tensor):
                # A copy, since it is read later and may be a weight or a counter. Larger ones are predictions.
                value = None if value.ndim or value.is_complex() else sharding.local(value).clone()
            if isinstance(value, _NUMBERS):
                factor = scale if key == "loss" else 1
                window.add(f"{modality}_{key}", as_scalar(value), samples, factor, self._iteration + 1)
                if key == "loss" and isinstance(batch, dict) and (names := batch.get(contracts.SAMPLE_BUCKET)):
                    window.add(f"{_BY_BUCKET}{names[0]}", as_scalar(value), samples, factor)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        size = self.batch_size_fn(batch) if self._counts_samples else 0
        accumulation = trainer.accumulate_grad_batches  # Lightning has divided `loss`, and only `loss`, by it
        if self._counts_samples:
            self._window.count("samples", size)
            if isinstance(batch, dict):
                self._window.count("replaced", len(batch.get(contracts.REPLACED, ())))
            self._add(self._window, pl_module, outputs, batch, size, accumulation)
        if self.acc_freq:
            if (loss := contracts.step_loss(outputs)) is not None:
                self._micro.add("loss", as_scalar(loss), size, accumulation)
            if (batch_idx + 1) % self.acc_freq == 0 and (micro := self._micro.close(trainer)["loss"]).weight:
                key = f"train{self._tag}/micro_loss_{batch_idx % accumulation + 1}"
                emit(trainer, {key: micro.mean}, max(self._iteration + 1, trainer.global_step))
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self._report_unstable(trainer)
        totals = self._window.close(trainer)
        self._samples_before += round(totals["samples"].sum)
        prefix = f"train{self._tag}"
        row: dict[str, float] = {
            **_means(trainer, prefix, totals),
            **_unstable_by_modality(prefix, totals),
            f"{prefix}/unstable_count": round(_overall(totals, "loss").nonfinite),
            "iteration": iteration,
            "sample_counter": self._samples_before,
            "epoch": trainer.current_epoch,
        }
        if replaced := round(totals["replaced"].sum):
            row[f"data{self._tag}/replaced_samples"] = replaced
        _forget_absent(trainer, f"{prefix}/loss", row)
        emit(trainer, row, iteration)
        windows = iteration // self.interval(trainer)
        if self.save_dir and trainer.is_global_zero and windows % self.save_every_log_n == 0:
            path = storage.join(self.save_dir, f"wandb_loss_log{self._tag}", f"Train_Iter{iteration:09d}.json")
            uploads.put(path, json.dumps(row).encode())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_unstable(trainer)

    def _report_unstable(self, trainer: Trainer) -> None:
        self._window.update()
        events = [term for term in self._window.nonfinite if self._leads and term[0].partition("_")[2] == "loss"]
        self._window.nonfinite.clear()
        for series, value, iteration in events[:_MAX_REPORTS]:
            kind = series.replace("other_", "").replace("_", " ")
            log.warning(f"unstable {kind} ({value}) at iteration {iteration} on rank {trainer.global_rank}.")
        if len(events) > _MAX_REPORTS:
            log.warning(f"{len(events) - _MAX_REPORTS} more unstable losses on rank {trainer.global_rank}.")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.reset()
        self._spread = LossSpread()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        is_prediction = isinstance(outputs, Tensor) and outputs.numel() > 1
        if (
            self._leads
            and not is_prediction
            and contracts.counts_samples(trainer)
            and (size := self.batch_size_fn(batch))
        ):
            self._add(self._validation, pl_module, outputs, batch, size, 1)
            self._validation.count("spread", self._spread.add(trainer, outputs, batch))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._leads or trainer.sanity_checking:
            return
        totals = self._validation.close(trainer)
        row = _means(trainer, "val", totals)
        if totals["spread"].sum and (stderr := self._spread.stderr(trainer)) is not None:
            row["val/loss_stderr"] = stderr
        if unstable := round(_overall(totals, "loss").nonfinite):
            row["val/unstable_count"] = unstable
        if not row:
            return
        _forget_absent(trainer, "val/loss", row)
        iteration = trainer.global_step if trainer.state.fn == TrainerFn.FITTING else self._iteration
        emit(trainer, row, iteration)
        if trainer.is_global_zero and ("val/loss" in row or unstable):
            spread = f" ± {row['val/loss_stderr']:.2g}" if "val/loss_stderr" in row else ""
            log.info(f"Iteration {iteration}: validation loss {row.get('val/loss', float('nan')):.5g}{spread}")


def _forget_absent(trainer: Trainer, key: str, row: dict[str, float]) -> None:
    """After a window with no finite loss, monitors and the progress bar must not go on seeing an old, healthy one."""
    if key not in row and key in trainer.callback_metrics:
        trainer.callback_metrics[key] = torch.tensor(float("nan"))


def _unstable_by_modality(prefix: str, totals: dict[str, Total]) -> dict[str, int]:
    named = {"img": totals["image_loss"], "video": totals["video_loss"]}
    if not any(total.weight or total.nonfinite for total in named.values()):
        return {}
    return {f"{prefix}/{name}_unstable_count": round(total.nonfinite) for name, total in named.items()}


def _overall(totals: dict[str, Total], loss: str) -> Total:
    return combine(totals[f"{modality}_{loss}"] for modality in _MODALITIES)


def _means(trainer: Trainer, prefix: str, totals: dict[str, Total]) -> dict[str, float]:
    series = [name for name in totals if name.partition("_")[0] in _MODALITIES]
    named = {key: _overall(totals, key) for key in sorted({name.partition("_")[2] for name in series})}
    named |= {name: totals[name] for name in series if not name.startswith("other") and totals[name].weight}
    named |= {name: totals[name] for name in sorted(totals) if name.startswith(_BY_BUCKET)}
    theirs = {key for key in trainer.logged_metrics if not re.fullmatch(r".*/(image_|video_)?(edm_)?loss", key)}
    return {f"{prefix}/{n}": total.mean for n, total in named.items() if total.weight and f"{prefix}/{n}" not in theirs}
