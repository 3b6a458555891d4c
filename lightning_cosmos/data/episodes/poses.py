"""An arm's motion from one pose to the next, seen from the first. A pose is x, y, z, roll, pitch, yaw and gripper."""

from typing import Literal

import numpy as np

Rotation = Literal["euler", "rotation_6d"]

POSE_WIDTH = 7
_BRIDGE_SCALE = 20  # of metres and radians, in NVIDIA's action-conditioned Predict2 and 2.5


def relative_actions(state_TD: np.ndarray, rotation: str) -> np.ndarray:
    """One row fewer than the state, whose arms lie side by side."""
    poses = state_TD.astype(np.float64).reshape(len(state_TD), -1, POSE_WIDTH)
    turned = _matrices(poses[..., 3:6])
    back = turned[:-1].swapaxes(-1, -2)
    move, turn = (back @ np.diff(poses[..., :3], axis=0)[..., None])[..., 0], back @ turned[1:]
    if rotation == "euler":
        parts = [_BRIDGE_SCALE * move, _BRIDGE_SCALE * _angles(turn)]
    else:
        parts = [move, turn[..., 0], turn[..., 1]]
    arms = np.concatenate([*parts, poses[1:, :, 6:]], axis=-1)
    return arms.reshape(len(arms), poses.shape[1] * arms.shape[2]).astype(np.float32)


def pose_after(state_D: np.ndarray, action_A: np.ndarray, rotation: str) -> np.ndarray:
    """The inverse of `relative_actions`, for one step."""
    poses = state_D.astype(np.float64).reshape(-1, POSE_WIDTH)
    actions, turned = action_A.astype(np.float64).reshape(len(poses), -1), _matrices(poses[:, 3:6])
    if rotation == "euler":
        move, turn = actions[:, :3] / _BRIDGE_SCALE, _matrices(actions[:, 3:6] / _BRIDGE_SCALE)
    else:  # predicted columns are only nearly orthonormal
        first = _unit(actions[:, 3:6])
        third = _unit(np.cross(first, actions[:, 6:9]))
        move, turn = actions[:, :3], np.stack([first, np.cross(third, first), third], axis=-1)
    parts = [poses[:, :3] + (turned @ move[..., None])[..., 0], _angles(turned @ turn), actions[:, -1:]]
    return np.concatenate(parts, axis=-1).flatten().astype(np.float32)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def _matrices(angles: np.ndarray) -> np.ndarray:
    """Rz(yaw) Ry(pitch) Rx(roll)."""
    (cr, cp, cy), (sr, sp, sy) = np.moveaxis(np.cos(angles), -1, 0), np.moveaxis(np.sin(angles), -1, 0)
    rows = [
        [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
        [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
        [-sp, cp * sr, cp * cr],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def _angles(R: np.ndarray) -> np.ndarray:
    level = np.hypot(R[..., 0, 0], R[..., 1, 0])
    is_locked = level < 1e-6  # roll and yaw then turn about one axis, and roll takes it all
    roll = np.where(is_locked, np.arctan2(-R[..., 1, 2], R[..., 1, 1]), np.arctan2(R[..., 2, 1], R[..., 2, 2]))
    yaw = np.where(is_locked, 0, np.arctan2(R[..., 1, 0], R[..., 0, 0]))
    return np.stack([roll, np.arctan2(-R[..., 2, 0], level), yaw], axis=-1)
