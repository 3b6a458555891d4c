"""Filling one process's scorecard from validation batches."""

import math
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch, derive_seed
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.evaluation import imagining
from lightning_cosmos.evaluation.actions import action_scores, predicts_actions
from lightning_cosmos.evaluation.comparison import OTHER_ACTIONS_LOSS
from lightning_cosmos.evaluation.continuations import Continuation, continued
from lightning_cosmos.evaluation.features import FrameFeatures
from lightning_cosmos.evaluation.keys import LEVEL_COUNT, LEVELS, OTHER_SAMPLE_LOSSES
from lightning_cosmos.evaluation.page import encoded
from lightning_cosmos.evaluation.samples import files_of, row_of, sample_losses
from lightning_cosmos.evaluation.scorecard import Scorecard, Shown
from lightning_cosmos.robot import ACTIONS, IS_ROLLOUT

_USUAL_FPS, _USUAL_ROLLOUT = 16, 32
_DECODED = "The data is a latent cache, so the truth is the tokenizer's decoding of it."


class Pick(NamedTuple):
    """A sample to generate. The order puts clips first, and depends on no batch size, bucket or rank."""

    order: tuple[bool, int]  # whether it is an image, and its seed
    file: str
    sample: Batch


class Scorer:
    def __init__(
        self,
        samples: int,
        given_frames: int,
        steps: int | None,
        guidance: float | None,
        features: str | None,
        levels: int,
        rollout_frames: int | None = None,
    ) -> None:
        require(samples >= 0, f"samples is {samples}; use 0 or more.")
        counts = {"given_frames": given_frames, "steps": steps, "noise_levels": levels}
        for name, value in (counts | {"rollout_frames": rollout_frames}).items():
            require(value is None or value >= 1, f"{name} is {value}; use 1 or more.")
        require(guidance is None or math.isfinite(guidance), f"guidance is {guidance}; use a number, or 0 for none.")
        self.samples, self.given_frames, self.steps, self.guidance = samples, given_frames, steps, guidance
        self.feature_source, self.levels, self.rollout_frames = features, levels, rollout_frames or _USUAL_ROLLOUT
        self._features: FrameFeatures | InputError | None = None
        self.reset()

    def reset(self) -> None:
        self.card = Scorecard()
        self.picks: list[Pick] = []
        if isinstance(self._features, FrameFeatures):
            self._features.model.cpu()  # training may need the memory

    def add_batch(self, module: Any, batch: Batch, outputs: Any, place: str, may_split: bool) -> None:
        """A filler is scored and not counted, since a sharded network needs every rank in every call."""
        size = contracts.batch_size(batch)
        asked = {**batch, LEVEL_COUNT: getattr(module, "val_noise_levels", None) or self.levels}
        outputs = module.loss(asked) if sample_losses(outputs) is None else outputs
        levels, losses = self._losses(module, asked, outputs, may_split)
        others = sample_losses(outputs, OTHER_SAMPLE_LOSSES) if levels else None
        actions = module.predict_actions(batch, self.steps) if predicts_actions(module) else None
        pixels = batch.get(contracts.VIDEO, batch.get(contracts.IMAGES))
        for row, file in enumerate(files_of(batch, size, place)[:size]):
            self.card.samples.append((file, tuple((pixels if actions is None else batch[ACTIONS]).shape[1:])))
            if losses is not None:
                self.card.add(file, {"val_loss": float(losses[row].mean())})
                self.card.losses.append((levels or [math.nan] * losses.shape[1], losses[row].tolist()))
            if others is not None:
                self.card.add(file, {OTHER_ACTIONS_LOSS: float(others[row].double().mean())})
            if actions is None:
                seed = int(batch[contracts.SAMPLE_SEED][row]) if contracts.SAMPLE_SEED in batch else derive_seed(file)
                self._consider((contracts.IMAGES in batch, seed), file, batch, row)
            elif IS_ROLLOUT not in batch or not batch[IS_ROLLOUT][row]:  # an attempt's actions are no truth
                self.card.add(file, action_scores(actions[row], batch[ACTIONS][row]))

    def _losses(self, module: Any, asked: Batch, outputs: Any, may_split: bool) -> tuple[list[float], Tensor | None]:
        """The noise levels, and each sample's loss at each."""
        losses, loss = sample_losses(outputs), contracts.step_loss(outputs)
        if losses is not None and (loss is None or not abs(float(losses.mean() - loss)) > 1e-3 * abs(float(loss))):
            return outputs[LEVELS].tolist() if LEVELS in outputs else [], losses.double().cpu()
        if not may_split:  # the ranks' batches differ in size
            return [], None
        # A subclass has a loss of its own, and tells only a batch's mean.
        alone = (contracts.step_loss(module.loss(row_of(asked, row))) for row in range(contracts.batch_size(asked)))
        return [], torch.tensor([[float(each)] for each in alone if each is not None], dtype=torch.float64)

    def _consider(self, order: tuple[bool, int], file: str, batch: Batch, row: int) -> None:
        if len(self.picks) < self.samples or (self.picks and order < self.picks[-1].order):
            pick = Pick(order, file, move_data_to_device(row_of(batch, row), torch.device("cpu")))
            self.picks = sorted([*self.picks, pick], key=lambda each: each.order)[: self.samples]

    def lengthened(self, pick: Pick, module: Any, data: Any) -> Pick:
        """A world model's sample becomes a long stretch of its episode."""
        if not imagining.follows_actions(module):
            return pick
        return pick._replace(sample=imagining.lengthened(pick.sample, module, data, self.rollout_frames))

    def generate(self, module: Any, pick: Pick) -> Continuation:
        options = {"steps": self.steps, "guidance": self.guidance, "seed": pick.order[1]}
        if imagining.follows_actions(module):
            return imagining.rolled_out(module, pick.sample, **options)
        return continued(module, pick.sample, self.given_frames, **options)

    def add_continuation(self, pick: Pick, made: Continuation) -> None:
        card, clips = self.card, (made.truth, made.generated)
        card.add(pick.file, made.scores())
        card.frame_errors += [imagining.frame_errors(made)] if ACTIONS in pick.sample else []
        card.notes += [_DECODED] * made.is_decoded
        if features := self._feature_model():
            true, generated = (features(clip[:, ~made.given]) for clip in clips)
            card.features.append((pick.file, true, generated))
        fps = min(max(float(pick.sample.get(contracts.FPS, [0])[0]) or _USUAL_FPS, 1), 120)
        caption, files = pick.sample.get(contracts.CAPTION, [""])[0], [encoded(clip, fps) for clip in clips]
        card.shown.append(Shown(pick.order, pick.file, caption, files[0], files[1], made.truth.shape[1] > 1))

    def _feature_model(self) -> FrameFeatures | None:
        if self._features is None and self.feature_source:
            try:
                self._features = FrameFeatures(self.feature_source)
            except InputError as error:
                self._features = error
        if isinstance(self._features, InputError):
            self.card.notes.append(f"There are no feature distances. {self._features}")
            return None
        return self._features
