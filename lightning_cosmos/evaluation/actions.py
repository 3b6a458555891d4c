"""A policy's actions against the recorded ones."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor
from torchmetrics.functional import mean_absolute_error, mean_squared_error

from lightning_cosmos.contracts import Batch
from lightning_cosmos.robot import FORWARD_DYNAMICS


@runtime_checkable
class PredictsActions(Protocol):
    def predict_actions(self, batch: Batch, steps: int | None = None) -> Tensor: ...


def predicts_actions(module: Any) -> bool:
    return isinstance(module, PredictsActions) and getattr(module, "mode", None) != FORWARD_DYNAMICS


def action_scores(predicted_KA: Tensor, recorded_KA: Tensor) -> dict[str, float]:
    """Of one chunk, in the dataset's units."""
    predicted, recorded = predicted_KA.cpu().double(), recorded_KA.cpu().double()
    return {
        "action_mae": float(mean_absolute_error(predicted, recorded)),
        "action_mse": float(mean_squared_error(predicted, recorded)),
        "first_action_mae": float(mean_absolute_error(predicted[0], recorded[0])),
    }
