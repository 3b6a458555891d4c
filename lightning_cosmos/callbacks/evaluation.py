from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from rich.console import Console
from rich.progress import track

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks.checkpointer import Checkpointer
from lightning_cosmos.callbacks.every_n import callbacks_of
from lightning_cosmos.callbacks.long_task import LongTask
from lightning_cosmos.callbacks.power_ema import PowerEMA
from lightning_cosmos.callbacks.watchdog import feed_watchdogs
from lightning_cosmos.callbacks.window import emit
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.evaluation.actions import predicts_actions
from lightning_cosmos.evaluation.comparison import REFERENCES, SCORES, Entry, compare
from lightning_cosmos.evaluation.continuations import Continues, latent_frames
from lightning_cosmos.evaluation.features import DINOV2
from lightning_cosmos.evaluation.imagining import follows_actions
from lightning_cosmos.evaluation.page import page
from lightning_cosmos.evaluation.scorecard import Scorecard
from lightning_cosmos.evaluation.scoring import Pick, Scorer
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.context import context_of
from lightning_cosmos.storage import uploads


class Evaluation(Callback):
    """Score the validation samples as `cosmos evaluate` does, log the scores, and write `evaluations/iter_N.html`.

    It runs as a part of validation, so with the EMA weights if there are any. The keys are `eval/psnr`,
    `eval/action_mae` and so on, each with its `_stderr`.

    Args:
        every_n: Join only the validations at multiples of so many optimizer steps, and at `max_steps`. By default all.
        samples: How many clips to generate; images make up the number. A policy acts on every validation sample.
        given_frames: The frames of each clip that the model is shown.
        steps: Sampler steps. By default the model's own.
        guidance: 0 is none. By default the model's own.
        features: The DINOv2 model for the feature distances, as a Hugging Face id or a folder. None leaves them out.
        noise_levels: How many to score the loss at, if the model has no `val_noise_levels`.
        save_dir: A path or URL for the pages. By default the trainer's `default_root_dir`.
        rollout_frames: The frames that a world model predicts from one frame and the true actions. By default 32.
    """

    def __init__(
        self,
        every_n: int | None = None,
        *,
        samples: int = 16,
        given_frames: int = 1,
        steps: int | None = None,
        guidance: float | None = None,
        features: str | None = DINOV2,
        noise_levels: int = 4,
        save_dir: str | None = None,
        rollout_frames: int | None = None,
    ) -> None:
        require(every_n is None or every_n >= 0, f"Evaluation: every_n is {every_n}; use 0 (never) or more steps.")
        self.every_n, self.save_dir = every_n, save_dir
        self.scorer = Scorer(samples, given_frames, steps, guidance, features, noise_levels, rollout_frames)
        self._is_on = False
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, Continues):
            if trainer.is_global_zero:
                log.warning(f"Evaluation cannot score {type(pl_module).__name__}, which is no DiffusionModule.")
        elif follows_actions(pl_module):
            require(self.scorer.given_frames == 1, "A world model starts from one frame. Leave given_frames out.")
        elif not predicts_actions(pl_module):
            latent_frames(pl_module, self.scorer.given_frames)

    def _is_due(self, trainer: Trainer) -> bool:
        if self.every_n is None or trainer.state.fn != "fit":
            return True
        step = trainer.global_step
        return self.every_n > 0 and (step % self.every_n == 0 or step == trainer.max_steps)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_on = isinstance(pl_module, Continues) and not trainer.sanity_checking and self._is_due(trainer)
        self.scorer.reset()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._is_on:
            place, context = f"{dataloader_idx}.{batch_idx}.{trainer.global_rank}", context_of(trainer)
            batch = context.first(batch, pl_module.device)
            with isolate_rng(), trainer.precision_plugin.forward_context(), context.splitting():
                self.scorer.add_batch(pl_module, batch, outputs, place, may_split=trainer.world_size == 1)
            if not contracts.counts_samples(trainer):
                self.scorer.reset()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_on:
            return
        try:
            with isolate_rng(), context_of(trainer).splitting():
                self._generate(trainer, pl_module)
        except InputError as error:  # a run from a cache may have no decoder, and must not end for that
            if trainer.state.fn != "fit":
                raise
            self.scorer.card.notes.append(f"Nothing was generated. {error}")
        sharding.reshard(pl_module)
        card = Scorecard.merged(Ranks.of(trainer).each(lambda: self.scorer.card))
        self.scorer.reset()
        if card.samples:
            self.publish(trainer, card)

    def _generate(self, trainer: Trainer, module: Any) -> None:
        def between_steps() -> None:
            feed_watchdogs(trainer)
            if any(task.outset for task in callbacks_of(trainer, LongTask)):  # a resume repeats only those validations
                for saver in callbacks_of(trainer, Checkpointer)[-1:]:
                    saver.stop_if_asked(trainer)

        turns, console = self._turns(trainer), Console(stderr=True)
        standing = _standing_inputs(trainer) if turns else {}
        is_quiet = trainer.state.fn == "fit" or not trainer.is_global_zero or not console.is_terminal
        for pick, is_own in track(turns, "Generating", console=console, transient=True, disable=is_quiet):
            sample = move_data_to_device({**standing, **pick.sample}, module.device)
            with trainer.precision_plugin.forward_context(), module.before_each_call(between_steps):
                continuation = self.scorer.generate(module, pick._replace(sample=sample))
            if is_own:
                self.scorer.add_continuation(pick, continuation)

    def _turns(self, trainer: Trainer) -> list[tuple[Pick, bool]]:
        """What this rank generates, and whether it scores it. All ranks take equally many sampler steps."""
        ranks, own = Ranks.of(trainer), self.scorer.picks
        orders = sorted(order for each in ranks.each(lambda: [pick.order for pick in own]) for order in each)
        chosen = set(orders[: self.scorer.samples])
        lengthened = partial(self.scorer.lengthened, module=trainer.lightning_module, data=trainer.datamodule)  # type: ignore[attr-defined]
        # Only now, as clips are large.
        shares = ranks.each(lambda: [lengthened(pick) for pick in own if pick.order in chosen])
        picks = sorted((pick for share in shares for pick in share), key=lambda pick: pick.order)
        if sharding.fsdp_units(trainer.lightning_module):  # a sharded network needs every rank in every call
            return [(pick, place % ranks.size == ranks.rank) for place, pick in enumerate(picks)]
        (group, groups), scores = contracts.data_rank(trainer), contracts.counts_samples(trainer)
        places = range(group, len(picks) + -len(picks) % groups, groups)
        return [(picks[place % len(picks)], scores and place < len(picks)) for place in places]

    def publish(self, trainer: Trainer, card: Scorecard) -> None:
        """Log one evaluation, on every rank."""
        step, is_averaged = trainer.global_step, any(each.is_applied for each in callbacks_of(trainer, PowerEMA))
        root = storage.redact(self.save_dir or trainer.default_root_dir)
        about = {"run": root, "iteration": step, "weights": "ema" if is_averaged else "plain"}
        (result,) = results = compare([Entry(about, card)])
        keys = [f"{name}{end}" for name in (*SCORES, *REFERENCES) for end in ("", "_stderr")]
        row = {f"eval/{key}": result[key] for key in keys if result[key] is not None}
        for each in result["by_rollout_length"]:
            row |= {f"eval/{key}_frame_{each['frame']}": each[key] for key in ("psnr", "repeat_psnr")}
        emit(trainer, row, step)
        if trainer.is_global_zero:
            name = f"{contracts.iteration_name(step)}.html"
            uploads.put(
                storage.join(self.save_dir or trainer.default_root_dir, "evaluations", name), page(results, [card])
            )
            scores = ", ".join(f"{key} {result[key]:.4g}" for key in SCORES if result[key] is not None)
            log.info(f"Iteration {step}: {scores}")
            for note in set(card.notes) - self._said:
                log.warning(note)
            self._said |= set(card.notes)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        uploads.flush()


def _standing_inputs(trainer: Trainer) -> dict[str, Any]:
    """A cache hands out the negative prompt's embedding only with a preview's batch."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    batch = data.preview_batch(1) if isinstance(data, contracts.HasPreviewBatch) else {}
    return {key: value for key, value in batch.items() if isinstance(value, Mapping)}
