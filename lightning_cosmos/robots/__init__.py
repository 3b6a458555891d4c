"""A trained policy at work: predict, plan, roll out and serve."""

from typing import TYPE_CHECKING

from lightning_cosmos import _on_first_use
from lightning_cosmos.robot import Robot

if TYPE_CHECKING:
    from lightning_cosmos.robots.callback import Rollouts
    from lightning_cosmos.robots.loading import load_policy
    from lightning_cosmos.robots.policy import Policy
    from lightning_cosmos.robots.rollouts import roll_out
    from lightning_cosmos.robots.server import serve
    from lightning_cosmos.robots.world_model import WorldModelEnv

__all__ = ["Policy", "Robot", "Rollouts", "WorldModelEnv", "load_policy", "roll_out", "serve"]
__getattr__ = _on_first_use(
    Policy="robots.policy",
    Rollouts="robots.callback",
    WorldModelEnv="robots.world_model",
    load_policy="robots.loading",
    roll_out="robots.rollouts",
    serve="robots.server",
)
