"""The built-in robot world as a Gymnasium environment. Importing this registers it."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from lightning_cosmos.data.episodes import world
from lightning_cosmos.robot import TASK
from lightning_cosmos.robots.environments import BUILT_IN


class ReachEnv(gymnasium.Env):
    def __init__(self) -> None:
        self.action_space = spaces.Box(-1, 1, (3,))
        picture, task = (
            spaces.Box(0, 255, (world.SIZE, world.SIZE, 3), np.uint8),
            spaces.Text(40, charset=string.printable),
        )
        self.observation_space = spaces.Dict({world.CAMERA: picture, world.STATE: spaces.Box(0, 1, (3,)), TASK: task})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.world = world.ReachWorld(self.np_random)
        return self.world.observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.world.step(action)
        success = self.world.has_succeeded
        return self.world.observation(), float(success), success, False, {"is_success": success}


gymnasium.register(BUILT_IN, f"{__name__}:ReachEnv", max_episode_steps=world.MAX_STEPS)
