"""What a policy knows of its robot and tasks: from its data, its start weights, or its checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cosmos import internals
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.policy.files import PolicyFiles
from lightning_cosmos.modules.policy.frames import Frames, Scale
from lightning_cosmos.modules.policy.layout import LossMasks, slots_of
from lightning_cosmos.modules.policy.tasks import TaskTexts
from lightning_cosmos.robot import HasRobot, Robot

POLICY_KEY = "cosmos_policy"
_FAR_OUTSIDE = 3  # of the normalised range, which ends at 1


class DescribesRobot(DiffusionModule):
    future_state: bool
    future_pictures: bool
    value: bool
    keep_statistics: bool
    texts: TaskTexts
    _masks: LossMasks
    _robot: Robot | None = None
    _frames: Frames | None = None
    _is_borrowed = False  # the robot is still that of `pretrained`
    _is_starting = False  # the checkpoint that is being loaded is that of `init_from`

    @property
    def robot(self) -> Robot:
        if self._robot is None:
            raise InputError("A PolicyModule learns of its robot from its data. Train it on an EpisodeDataModule.")
        return self._robot

    @robot.setter
    def robot(self, robot: Robot) -> None:
        self._robot, self._frames = robot, None

    @property
    def frames(self) -> Frames:
        if self._frames is None or self._frames.device != self.device:
            slots = slots_of(self.robot, blank=self.tokenizer.temporal > 1, **self._predicted())
            self._frames = Frames(self.robot, slots, self.tokenizer, self._masks, self.device)
        return self._frames

    def _predicted(self) -> dict[str, bool]:
        return {"future_state": self.future_state, "future_pictures": self.future_pictures, "value": self.value}

    def adopt(self, files: PolicyFiles) -> None:
        self.robot, self._is_borrowed = files.robot, True
        self.texts.learn(files.embeddings if files.has_embeddings_of(self.text_encoder) else {})

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, HasRobot):  # type: ignore[attr-defined]
            earlier = None if self._is_borrowed and self._resumes() else self._robot
            if earlier and stage != "fit":
                changes = "; ".join(earlier.differences(data.robot))
                require(not changes, f"This data is not of the policy's robot: {changes}. Use its settings.")
            else:
                self.robot = data.robot
                self._start_from(earlier)
            self.texts.cached, self._is_borrowed = data.task_embeddings(), False
            require(
                not data.has_rollouts or self.frames.slots[-1].part != "action",
                "Rollouts teach the future and the value, and this policy predicts neither. Leave the rollouts out.",
            )
        self.check_size(1, self.robot.height, self.robot.width)
        count, most = len(self.frames.slots), self._network.size_limits()[1][0]
        require(count <= most, f"This policy has {count} frames, and its network takes {most}. Use fewer cameras.")

    def _start_from(self, earlier: Robot | None) -> None:
        """The start weights' numbers mean what they did only with their statistics."""
        if earlier is None:
            return
        own = self.robot
        if changes := earlier.differences(own):
            log.info(f"This data differs from what the policy trained on: {'; '.join(changes)}.")
        same_widths = (earlier.action_width, earlier.state_width) == (own.action_width, own.state_width)
        if self.keep_statistics and same_widths and earlier.statistics != own.statistics:
            log.info("Actions and states are normalised with the statistics that the policy trained with.")
            self._keep_statistics_of(earlier, "set --model.keep_statistics false")

    def _keep_statistics_of(self, earlier: Robot, remedy: str) -> None:
        for part in ("actions", "proprio"):
            ends = torch.tensor([self.robot.statistics[f"{part}_{end}"] for end in ("min", "max")])
            scale = Scale(earlier, part, torch.device("cpu"))
            if ((ends - scale.centre).abs() > _FAR_OUTSIDE * scale.half + 1e-4 * (1 + scale.centre.abs())).any():
                log.warning(f"this data's {part} lie far outside the policy's range. For another robot, {remedy}.")
        self.robot = dataclasses.replace(self.robot, statistics=earlier.statistics)

    def load_start_weights(self) -> None:
        self._is_starting = True
        super().load_start_weights()
        self._is_starting = False

    def _follow(self, checkpoint: Mapping[str, Any]) -> None:
        super()._follow(checkpoint)
        if (stored := checkpoint.get(POLICY_KEY)) is None:
            require(self._is_starting, "This checkpoint is no policy's. To start from it, use --model.init_from.")
            return
        robot, trains = Robot(**stored["robot"]), internals.attached_trainer(self) is not None
        if not trains or stored["text_encoder"] == self._text_fingerprint():
            self.texts.learn({**stored["embeddings"], **self.texts.known})
        if self._is_starting and self._robot is not None:
            return self._start_from(robot)
        changes = robot.differences(self._robot) if trains and self._robot else []
        now = self._predicted()
        changes += [
            f"{name} was {was} and is {now[name]}" for name, was in stored["predicted"].items() if was != now[name]
        ]
        require(
            not changes or self._is_starting,
            f"The checkpoint is of a policy with other frames: {'; '.join(changes)}. Set that back, or start a new run "
            "with --model.init_from.",
        )
        if trains and self._robot:
            self._keep_statistics_of(robot, "start a new run in another --trainer.default_root_dir")
        else:
            self.robot, self._is_borrowed = robot, False

    def _text_fingerprint(self) -> str | None:
        return self.text_encoder.fingerprint() if self.text_encoder else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[POLICY_KEY] = {
            "robot": dataclasses.asdict(self.robot),
            "predicted": self._predicted(),
            "text_encoder": self._text_fingerprint(),
            "text_length": self.texts.length,
            "embeddings": self.texts.stored(self.robot.tasks),
        }
