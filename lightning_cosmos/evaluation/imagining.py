"""A world model's long rollout of a held-out episode's actions, beside the truth."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch
from lightning_cosmos.errors import InputError
from lightning_cosmos.evaluation.continuations import Continuation
from lightning_cosmos.robot import ACTIONS, FORWARD_DYNAMICS


@runtime_checkable
class Imagines(Protocol):
    def imagine_chunks(self, first: Any, actions: Any, **options: Any) -> Iterator[Tensor]: ...


@runtime_checkable
class HasLongClips(Protocol):
    def long_clip(self, name: str, frames: int) -> dict[str, Any]: ...


def follows_actions(module: Any) -> bool:
    return isinstance(module, Imagines) and getattr(module, "mode", None) == FORWARD_DYNAMICS


def lengthened(sample: Batch, module: Any, data: Any, frames: int) -> Batch:
    """Even a short episode gets actions for all `frames`, as the ranks must take equally many sampler steps."""
    if not isinstance(data, HasLongClips):
        return sample
    with suppress(InputError):  # a later picture is damaged, and the sample's own still serve
        sample = data.long_clip(sample[contracts.SAMPLE_PATH][0], frames)
    actions = sample[ACTIONS]
    rows = torch.arange(frames * module.robot.actions_per_frame).clamp(max=actions.shape[1] - 1)
    return {**sample, ACTIONS: actions[:, rows], contracts.VIDEO: sample[contracts.VIDEO][:, :, : 1 + frames]}


def rolled_out(module: Imagines, sample: Batch, **options: Any) -> Continuation:
    truth, task = sample[contracts.VIDEO], sample.get(contracts.CAPTION, "")
    chunks = module.imagine_chunks(truth[:, :, 0], sample[ACTIONS], task=task, **options)
    predicted = torch.cat([truth[:, :, :1], *chunks], dim=2)[0, :, : truth.shape[2]]
    return Continuation(truth[0], predicted, torch.arange(truth.shape[2], device=truth.device) == 0, False)


def frame_errors(made: Continuation) -> list[list[float]]:
    """For each frame after the first: the mean squared error of the prediction, and of repeating the first."""
    truth, predicted = made.truth.unbind(1), made.generated.unbind(1)
    return [
        [float((each.float() - true).square().mean()) for each in (own, truth[0])]
        for own, true in zip(predicted[1:], truth[1:], strict=True)
    ]
