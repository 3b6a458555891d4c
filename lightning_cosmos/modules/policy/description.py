"""What a policy or a world model knows of its robot and tasks: from its data, its start weights, or its checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_cosmos import internals
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.policy.files import PolicyFiles
from lightning_cosmos.modules.policy.frames import Scale
from lightning_cosmos.modules.policy.tasks import TaskTexts
from lightning_cosmos.robot import POLICY, HasRobot, Robot

POLICY_KEY = "cosmos_policy"
_FAR_OUTSIDE = 3  # of the normalised range, which ends at 1


def mode_of(checkpoint: Mapping[str, Any]) -> str | None:
    """None for a video model's."""
    return checkpoint[POLICY_KEY].get("mode") or POLICY if POLICY_KEY in checkpoint else None


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{name} was {was} and is {now.get(name)}" for name, was in then.items() if was != now.get(name)]


def warn_of_other_settings(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Those of `now` that the start weights recorded."""
    if changes := "; ".join(_differences({name: then[name] for name in now if name in then}, now)):
        log.warning(f"the start weights trained with other settings: {changes}. To go on from them, set that back.")


class DescribesRobot(DiffusionModule):
    mode: str | None = None  # of a model that learns from clips
    keep_statistics: bool
    texts: TaskTexts
    _noun = "policy"
    _robot: Robot | None = None
    _is_borrowed = False  # the robot is still that of `pretrained`
    _is_starting = False  # the checkpoint that is being loaded is that of `init_from`

    @property
    def robot(self) -> Robot:
        if self._robot is None:
            raise InputError(f"A {self._noun} learns of its robot from its data. Train it on an EpisodeDataModule.")
        return self._robot

    @robot.setter
    def robot(self, robot: Robot) -> None:
        self._robot = robot

    def _predicted(self) -> dict[str, Any]:
        """The settings that decide what the network's inputs and outputs mean."""
        raise NotImplementedError

    def _fit_robot(self, has_rollouts: bool) -> None:
        """Runs in `setup`, once the robot is known."""

    def _usual_captions(self) -> Sequence[str]:
        return self.robot.tasks

    def adopt(self, files: PolicyFiles) -> None:
        self.robot, self._is_borrowed = files.robot, True
        self.texts.learn(files.embeddings if files.has_embeddings_of(self.text_encoder) else {})

    def setup(self, stage: str) -> None:
        has_rollouts = False
        if isinstance(data := self.trainer.datamodule, HasRobot):  # type: ignore[attr-defined]
            earlier = None if self._is_borrowed and self._resumes() else self._robot
            if earlier and stage != "fit":
                changes = "; ".join(earlier.differences(data.robot))
                require(not changes, f"This data is not of the {self._noun}'s robot: {changes}. Use its settings.")
            else:
                self.robot = data.robot
                self._start_from(earlier)
            self.texts.cached, self._is_borrowed, has_rollouts = data.task_embeddings(), False, data.has_rollouts
        self._fit_robot(has_rollouts)

    def _start_from(self, earlier: Robot | None) -> None:
        """The start weights' numbers mean what they did only with their statistics."""
        if earlier is None:
            return
        own = self.robot
        if changes := earlier.differences(own):
            log.info(f"This data differs from what the {self._noun} trained on: {'; '.join(changes)}.")
        meanings = {(each.action_width, each.state_width, each.relative_poses) for each in (earlier, own)}
        if self.keep_statistics and len(meanings) == 1 and earlier.statistics not in ({}, own.statistics):
            log.info(f"Actions and states are normalised with the statistics that the {self._noun} trained with.")
            self._keep_statistics_of(earlier, "set --model.keep_statistics false")

    def _keep_statistics_of(self, earlier: Robot, remedy: str) -> None:
        for part in ("actions", "proprio"):
            ends = torch.tensor([self.robot.statistics[f"{part}_{end}"] for end in ("min", "max")])
            scale = Scale(earlier, part, torch.device("cpu"))
            if ((ends - scale.centre).abs() > _FAR_OUTSIDE * scale.half + 1e-4 * (1 + scale.centre.abs())).any():
                problem = f"this data's {part} lie far outside the {self._noun}'s range"
                log.warning(f"{problem}. For another robot, {remedy}.")
        quantiles = {name: rows for name, rows in self.robot.statistics.items() if name.endswith(("q01", "q99"))}
        self.robot = dataclasses.replace(self.robot, statistics=quantiles | earlier.statistics)  # a policy has none

    def load_start_weights(self) -> None:
        self._is_starting = True
        super().load_start_weights()
        self._is_starting = False

    def _follow(self, checkpoint: Mapping[str, Any]) -> None:
        super()._follow(checkpoint)
        if (stored := checkpoint.get(POLICY_KEY)) is None:
            problem = f"This checkpoint is no {self._noun}'s"
            require(self._is_starting, f"{problem}. To start from it, use --model.init_from.")
            return
        robot, trains = Robot(**stored["robot"]), internals.attached_trainer(self) is not None
        if not trains or stored["text_encoder"] == self._text_fingerprint():
            self.texts.learn({**stored["embeddings"], **self.texts.known})
        if self._is_starting and self._robot is not None:
            warn_of_other_settings(stored["predicted"], self._predicted())
            return self._start_from(robot)
        changes = robot.differences(self._robot) if trains and self._robot else []
        if not trains or not self._robot:
            self.robot, self._is_borrowed = robot, False
        then, now = {"mode": stored.get("mode"), **stored["predicted"]}, {"mode": self.mode, **self._predicted()}
        changes += _differences(then, now)
        require(
            not changes or self._is_starting,
            f"The checkpoint is of a {self._noun} with other frames: {'; '.join(changes)}. Set that back, or start a "
            "new run with --model.init_from.",
        )
        if self.robot is not robot:
            self._keep_statistics_of(robot, "start a new run in another --trainer.default_root_dir")

    def _text_fingerprint(self) -> str | None:
        return self.text_encoder.fingerprint() if self.text_encoder else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[POLICY_KEY] = {
            "robot": dataclasses.asdict(self.robot),
            "mode": self.mode,
            "predicted": self._predicted(),
            "text_encoder": self._text_fingerprint(),
            "text_length": self.texts.length,
            "embeddings": self.texts.stored(self._usual_captions()),
        }
