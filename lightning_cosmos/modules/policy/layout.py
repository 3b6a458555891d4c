"""The order of a policy's latent frames, and which are given and scored in each kind of sample."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cosmos.robot import Robot
from lightning_cosmos.slots import Slot

POLICY, WORLD_MODEL, VALUE_FUNCTION = range(3)  # the kinds of sample

_PRESENT, _FUTURE = {"proprio", "picture"}, {"future_proprio", "future_picture"}
_GROUPS = {"demo": {"action", *_FUTURE, "value"}, "world_model": {*_FUTURE, "value"}, "value_function": {"value"}}


class LossMasks(NamedTuple):
    hide_present: bool
    hide_future: bool
    one_part_each: bool
    action_weight: float


class Tables(NamedTuple):
    """Each has a row for each kind of sample, and a column for each frame."""

    given: Tensor
    weights: Tensor
    metric_names: list[str]
    metric_shares: Tensor  # one such table for each name, whose row sums to 1 or 0
    always_given: int  # leading frames, in every kind of sample


def slots_of(robot: Robot, *, blank: bool, future_state: bool, future_pictures: bool, value: bool) -> tuple[Slot, ...]:
    has_state = robot.state_width > 0
    return (
        *[Slot("blank")] * blank,
        *[Slot("proprio", 1 + robot.past_states, robot.state_width)] * has_state,
        *[Slot("picture", camera=camera) for camera in robot.cameras] * (1 + robot.past_frames),
        Slot("action", robot.chunk_size, robot.action_width),
        *[Slot("future_proprio", 1, robot.state_width)] * (future_state and has_state),
        *[Slot("future_picture", camera=camera) for camera in robot.cameras] * future_pictures,
        *[Slot("value", 1, 1)] * value,
    )


def tables_of(slots: tuple[Slot, ...], masks: LossMasks, device: torch.device) -> Tables:
    def table(rows: list[Collection[str]], of: Callable[[Slot], str] = lambda slot: slot.part) -> Tensor:
        return torch.tensor([[of(slot) in row for slot in slots] for row in rows], device=device)

    everything: set[str] = {slot.part for slot in slots}
    hidden = ({*_PRESENT, "action"} if masks.hide_present else set()) | (_FUTURE if masks.hide_future else set())
    given: list[Collection[str]] = [
        {"blank", *_PRESENT},
        {"blank", *_PRESENT, "action"},
        everything - hidden - {"value"},
    ]
    scored: list[Collection[str]] = [{"action"}, _FUTURE, {"value"}]
    if not masks.one_part_each:
        scored = [everything, everything, {"value"} if hidden else everything]
    if "value" not in everything:  # such a sample would have nothing to predict
        given[VALUE_FUNCTION], scored[VALUE_FUNCTION] = given[WORLD_MODEL], scored[WORLD_MODEL]
    weights = table(scored) * torch.where(table([{"action"}]), masks.action_weight, 1.0)

    shares = {
        f"{group}_sample_{name}": table([{name} if row == kind else () for row in range(3)], _metric_part).float()
        for kind, (group, parts) in enumerate(_GROUPS.items())
        for name in dict.fromkeys(_metric_part(slot) for slot in slots if slot.part in parts)
    }
    always_given = next(place for place, slot in enumerate(slots) if not all(slot.part in row for row in given))
    metric_shares = torch.stack([each / each.sum() for each in shares.values()])
    return Tables(table(given), weights, list(shares), metric_shares, always_given)


def _metric_part(slot: Slot) -> str:
    if slot.part != "future_picture":
        return slot.part
    return "future_wrist_image" if is_wrist(slot.camera) else "future_image"


def is_wrist(camera: str) -> bool:
    return "wrist" in camera or "hand" in camera
