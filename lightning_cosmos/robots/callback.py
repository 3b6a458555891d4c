import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks.checkpointer import Checkpointer
from lightning_cosmos.callbacks.every_n import callbacks_of
from lightning_cosmos.callbacks.sample_preview import GifTask, evaluating
from lightning_cosmos.callbacks.watchdog import feed_watchdogs
from lightning_cosmos.callbacks.window import emit
from lightning_cosmos.errors import CosmosError, log, require
from lightning_cosmos.modules import PolicyModule
from lightning_cosmos.parallel import sharding
from lightning_cosmos.robot import POLICY
from lightning_cosmos.robots.environments import BUILT_IN
from lightning_cosmos.robots.policy import Policy
from lightning_cosmos.robots.rollouts import FIRST_SEED, describe_results, roll_out
from lightning_cosmos.storage import uploads

_METRICS = ("success_rate", "mean_best_reward", "mean_return", "mean_steps")


class Rollouts(GifTask):
    """Run a policy in closed loop during training, with the EMA weights if there are any.

    It logs `rollout/success_rate`, `rollout/mean_best_reward`, `rollout/mean_return` and `rollout/mean_steps`, and
    writes `rollouts/iter_N.gif`. The environment is tried before the first step. If it fails later, training goes on.

    Args:
        every_n: Optimizer steps between rollouts; there is also one at `max_steps`. 0 for none.
        env: As in `roll_out`, like the other arguments.
        episodes: How many, from the same seeds each time.
    """

    def __init__(
        self,
        every_n: int = 1000,
        *,
        env: str | Callable[[], Any] = BUILT_IN,
        episodes: int = 50,
        seed: int = FIRST_SEED,
        env_args: dict[str, Any] | None = None,
        rename: dict[str, str] | None = None,
        task: str | None = None,
        max_steps: int | None = None,
        parallel: int = 64,
        workers: int = 0,
        video_episodes: int = 4,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "every_n", "__class__")}
        super().__init__(every_n)
        self.options = options

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_policy = isinstance(pl_module, PolicyModule) or getattr(pl_module, "mode", None) == POLICY
        require(is_policy, f"Rollouts needs a PolicyModule or a Cosmos 3 policy, not this {type(pl_module).__name__}.")
        super().on_train_start(trainer, pl_module)
        if self.every_n:
            trial = self._roll_out(trainer, episodes=1, max_steps=1, workers=min(self.options["workers"], 1))
            if isinstance(trial, CosmosError):
                raise trial

    def run(self, trainer: Trainer, pl_module: LightningModule, batch: Any, iteration: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            results = self._roll_out(trainer, video=(file := Path(folder, "episodes.gif")))
            gif = file.read_bytes() if file.exists() else None
        if isinstance(results, CosmosError):
            if trainer.is_global_zero:
                log.warning(f"no rollouts at iteration {iteration}: {results}")
            return
        emit(trainer, {f"rollout/{key}": results[key] for key in _METRICS if results[key] is not None}, iteration)
        if trainer.is_global_zero:
            log.info(f"Iteration {iteration}, {describe_results(results)}")
        if gif:
            name = f"{contracts.iteration_name(iteration)}.gif"
            uploads.put(storage.join(trainer.default_root_dir, "rollouts", name), gif)
            self._log_gif(trainer, "rollouts", gif, iteration)

    def _roll_out(self, trainer: Trainer, **changes: Any) -> dict[str, Any] | CosmosError:
        """Rank 0 simulates. The others follow its predictions, and at the end hear of its outcome."""
        policy = _SharedPolicy(trainer)
        outcome: dict[str, Any] | CosmosError
        with evaluating(trainer, "rollout"):
            if not trainer.is_global_zero:
                return policy.follow()
            try:
                outcome = roll_out(policy, **self.options | changes)
            except CosmosError as error:
                if policy.is_stopping:  # every rank has this error
                    raise
                outcome = error
            trainer.strategy.broadcast(outcome)
        return outcome


class _SharedPolicy(Policy):
    is_stopping = False

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.lightning_module, dtype="bfloat16" if "bf16" in trainer.precision else "float32")
        self._trainer, self._is_sharded = trainer, bool(sharding.fsdp_units(self.module))

    def predict_batch(self, observations: Any, **options: Any) -> list[dict[str, Any]]:
        self._trainer.strategy.broadcast((observations if self._is_sharded else None, options))
        self._between_predictions()
        return super().predict_batch(observations, **options)

    def follow(self) -> Any:
        """A sharded network needs every rank in every call."""
        while isinstance(message := self._trainer.strategy.broadcast(None), tuple):
            self._between_predictions()
            with suppress(CosmosError):  # rank 0 has the same error, and is about to say so
                if self._is_sharded:
                    super().predict_batch(message[0], **message[1])
        return message

    def _between_predictions(self) -> None:
        feed_watchdogs(self._trainer)
        for saver in callbacks_of(self._trainer, Checkpointer)[-1:]:
            self.is_stopping = True
            saver.stop_if_asked(self._trainer)
            self.is_stopping = False
