"""What a policy and its data agree on: the robot, and the keys of a batch of its steps."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

# In the dataset's units. The pictures are under `video`: past and present ones, then future ones, camera by camera.
ACTIONS = "actions"  # (B, chunk, action width)
PROPRIO = "proprio"  # (B, 1 + past states, state width), the oldest first
FUTURE_PROPRIO = "future_proprio"  # (B, state width)
VALUE = "value_function_return"  # (B,), in [-1, 1]
IS_ROLLOUT = "rollout_data_mask"
IS_WORLD_MODEL_SAMPLE = "world_model_sample_mask"
IS_VALUE_SAMPLE = "value_function_sample_mask"

TASK = "task"  # in an observation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Robot:
    """What a policy sees and does. It comes from the data, and is stored in checkpoints and exports.

    Args:
        cameras: Their names, in the model's order.
        state: The features that are joined into the state, each with its width.
        action_width: Numbers in one action.
        chunk_size: Actions predicted at once.
        action_features: The features that are joined into an action.
        height: Pictures are stretched to this size.
        width: See `height`.
        past_frames: Earlier pictures that the policy sees beside the present one.
        past_states: Likewise, states.
        fps: Steps a second, if known.
        tasks: The instructions that it trained on; at most 256 are kept.
        statistics: Lists under `actions_min`, `proprio_max` and so on, as in NVIDIA's `dataset_statistics.json`.
    """

    cameras: list[str]
    state: dict[str, int]
    action_width: int
    chunk_size: int
    action_features: list[str] = dataclasses.field(default_factory=list)
    height: int = 224
    width: int = 224
    past_frames: int = 0
    past_states: int = 0
    fps: float | None = None
    tasks: list[str] = dataclasses.field(default_factory=list)
    statistics: dict[str, list[float]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def state_width(self) -> int:
        return sum(self.state.values())

    def differences(self, other: "Robot") -> list[str]:
        """Those that change what the network's frames mean."""
        names = [field.name for field in dataclasses.fields(self) if field.name not in ("fps", "tasks", "statistics")]
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return [f"{name} was {was} and is {now}" for name, (was, now) in pairs.items() if str(was) != str(now)]


@runtime_checkable
class HasRobot(Protocol):
    """A data module of robot steps, after its `setup`."""

    robot: Robot
    has_rollouts: bool

    def task_embeddings(self) -> Mapping[str, Any]: ...


@runtime_checkable
class ImaginesPictures(Protocol):
    """A module that can say whether its batches need future pictures."""

    future_pictures: bool
