"""What a policy knows of its robot and tasks: from its data, its start weights, or its checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from lightning_cosmos import internals
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.modules.diffusion import DiffusionModule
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

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, HasRobot):  # type: ignore[attr-defined]
            earlier, self.robot, self.texts.cached = self._robot, data.robot, data.task_embeddings()
            if earlier is not None and not self._resumes():
                self._start_from(earlier)
            require(
                not data.has_rollouts or self.frames.slots[-1].part != "action",
                "Rollouts teach the future and the value, and this policy predicts neither. Leave the rollouts out.",
            )
        self.check_size(1 + (len(self.frames.slots) - 1) * self.tokenizer.temporal, self.robot.height, self.robot.width)

    def _start_from(self, earlier: Robot) -> None:
        """The start weights' numbers mean what they did only with their statistics."""
        own, cpu = self.robot, torch.device("cpu")
        same_widths = (earlier.action_width, earlier.state_width) == (own.action_width, own.state_width)
        if changes := earlier.differences(own):
            log.info(f"This data differs from what the policy trained on: {'; '.join(changes)}.")
        if not self.keep_statistics or not same_widths or earlier.statistics == own.statistics:
            return
        self.robot = dataclasses.replace(own, statistics=earlier.statistics)
        log.info("Actions and states are normalised with the statistics that the policy trained with.")
        for part in ("actions", "proprio"):
            ends = torch.tensor([own.statistics[f"{part}_{end}"] for end in ("min", "max")])
            scale = Scale(earlier, part, cpu)
            if ((ends - scale.centre).abs() > _FAR_OUTSIDE * scale.half + 1e-4 * (1 + scale.centre.abs())).any():
                log.warning(
                    f"this data's {part} lie far outside those. If so meant, set --model.keep_statistics false."
                )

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
        self.robot = dataclasses.replace(self.robot, statistics=robot.statistics) if trains and self._robot else robot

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
