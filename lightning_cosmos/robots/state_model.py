"""The robot's state inside a world model, which predicts only pictures."""

import numpy as np

from lightning_cosmos.data.episodes.clips import ClipSamples
from lightning_cosmos.data.episodes.poses import pose_after

_RIDGE = 1e-6


class StateModel:
    """Relative poses are added up exactly. Otherwise the next state is a linear map of the state and the action.

    That fits target positions, velocities and a gripper. `explained` is the share of the states' changes that it gets.
    """

    def __init__(self, clips: ClipSamples) -> None:
        robot = clips.robot
        self.rotation, self.explained = robot.relative_poses, 1.0
        self.low, self.high = (np.array(robot.statistics[f"proprio_{end}"], "f4") for end in ("min", "max"))
        if self.rotation or not robot.state:
            return
        episodes = [clips.steps(index) for index in clips.surveyed()]
        before = np.concatenate([np.hstack([state, actions])[:-1] for actions, state in episodes], dtype=np.float64)
        changes = np.concatenate([np.diff(state.astype(np.float64), axis=0) for _, state in episodes])
        self.centre, self.drift, spread = before.mean(0), changes.mean(0), before.std(0)
        inverse = np.divide(1, spread, np.zeros_like(spread), where=spread > 1e-6 * abs(self.centre))
        inputs, targets = (before - self.centre) * inverse, changes - self.drift
        gram = inputs.T @ inputs + _RIDGE * len(inputs) * np.eye(len(spread))
        self.weights = inverse[:, None] * np.linalg.solve(gram, inputs.T @ targets)
        left, whole = (targets - (before - self.centre) @ self.weights).var(0), targets.var(0)
        self.explained = float(1 - (left[whole > 0] / whole[whole > 0]).mean()) if whole.any() else 1.0

    def after(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        if self.rotation:
            return pose_after(state, action, self.rotation)
        if not len(state):
            return state
        change = (np.concatenate([state, action]) - self.centre) @ self.weights + self.drift
        return (state + change).astype(np.float32).clip(self.low, self.high)
