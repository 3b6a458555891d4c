"""What a policy or a world model and its data agree on: the robot, and the keys of a batch of its steps."""

import dataclasses
import math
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

# For a world model, `video` is a clip with the cameras tiled, and `actions` lead from its first frame to its last.
OTHER_ACTIONS = "other_actions"  # in validation: those of another sample

TASK = "task"  # in an observation
FORWARD_DYNAMICS, INVERSE_DYNAMICS, POLICY = "forward_dynamics", "inverse_dynamics", "policy"  # a model's `mode`


@dataclasses.dataclass(frozen=True, kw_only=True)
class Robot:
    """What a policy or a world model sees and does. It comes from the data, and is stored in checkpoints and exports.

    Args:
        cameras: Their names, in the model's order.
        state: The features that are joined into the state, each with its width.
        action_width: Numbers in one action.
        chunk_size: Actions predicted at once, or the frames that a clip has after its first.
        action_features: The features that are joined into an action.
        height: Pictures are stretched to this size.
        width: See `height`.
        past_frames: Earlier pictures that the policy sees beside the present one.
        past_states: Likewise, states.
        frame_stride: Steps from one frame of a clip to the next.
        relative_poses: `euler` or `rotation_6d` if an action is the change of pose between two frames.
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
    frame_stride: int = 1
    relative_poses: str | None = None
    fps: float | None = None
    tasks: list[str] = dataclasses.field(default_factory=list)
    statistics: dict[str, list[float]] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def state_width(self) -> int:
        return sum(self.state.values())

    @property
    def actions_per_frame(self) -> int:
        return 1 if self.relative_poses else self.frame_stride

    @property
    def chunk_actions(self) -> int:
        return self.chunk_size * self.actions_per_frame

    @property
    def frame_rate(self) -> float | None:
        return self.fps and self.fps / self.frame_stride

    @property
    def action_rate(self) -> float | None:
        return self.frame_rate if self.relative_poses else self.fps

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of cameras in a clip's frame."""
        rows = math.isqrt(len(self.cameras))
        return rows, math.ceil(len(self.cameras) / rows)

    @property
    def clip_size(self) -> tuple[int, int, int]:
        return 1 + self.chunk_size, self.grid[0] * self.height, self.grid[1] * self.width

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


@runtime_checkable
class LearnsFromClips(Protocol):
    """A module whose samples are clips with their actions."""

    imitates: bool  # it learns to act as the episodes do, and not only what actions lead to
