from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import torch
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch
from lightning_cosmos.diffusion import Conditioning
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.evaluation.keys import LEAST_RATIO, OTHER_LOSS, OTHER_SAMPLE_LOSSES, SAMPLE_LOSSES
from lightning_cosmos.modules.actions.bridge import bridge_robot, release_with_actions
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.modules.policy.description import DescribesRobot, warn_of_other_settings
from lightning_cosmos.modules.policy.files import PolicyFiles, open_policy
from lightning_cosmos.modules.policy.frames import Scale
from lightning_cosmos.modules.policy.tasks import TaskTexts
from lightning_cosmos.modules.start_weights import stored_parts
from lightning_cosmos.robot import ACTIONS, FORWARD_DYNAMICS, OTHER_ACTIONS, HasRobot, Robot

Normalization = Literal["range", "quantiles", "none"]

_USUAL_FPS = 24.0
_EMPTY_TOKENS = 16  # any number of equal tokens has the same effect


@runtime_checkable
class SizesActionLayers(Protocol):
    def take_actions(self, numbers: int, frames: int, form: Any) -> None: ...


def _action_settings(arguments: Mapping[str, Any]) -> list[Any]:
    """The inputs and the form of the action layers in a module's stored arguments, or None for each."""
    return [(arguments.get("net") or {}).get("init_args", {}).get(name) for name in ("action_inputs", "action_form")]


class ActionModule(DescribesRobot):
    """Trains a world model: given a frame and some actions, it shows what happens. It takes `DiffusionModule`'s too.

    `pretrained` may be a video model, which gets new action layers, one of NVIDIA's action-conditioned models, or an
    export of this class. The network gets the normalised actions as the keyword argument `actions`.

    Args:
        conditioning: Only its `text_dropout` is used. By default there is none.
        action_form: `frame` gives each latent frame its own actions, as in Predict2.5, and `chunk` gives every frame
            all of them, as in Predict2. By default that of `pretrained`, else `frame`.
        normalization: Scale each dimension's `range`, or that between its 1% and 99% `quantiles`, to [-1, 1]. By
            default `range`, but `none` for `euler` poses, which are then what NVIDIA's models take.
        use_tasks: Give the episode's task as the caption. By default it is empty, as a task gives the actions away.
        keep_statistics: When starting from a model of the same widths, normalise as it did, not by the new data.
    """

    mode: str = FORWARD_DYNAMICS
    imitates = False
    _noun = "world model"
    _scales: tuple[Robot, torch.device, dict[str, Scale]] | None = None
    _has_released_layers = False

    def __init__(
        self,
        *,
        conditioning: Conditioning | None = None,
        pretrained: str | None = None,
        action_form: Literal["frame", "chunk"] | None = None,
        normalization: Normalization | None = None,
        use_tasks: bool = False,
        keep_statistics: bool = True,
        **kwargs: Any,
    ) -> None:
        require(action_form in (None, "frame", "chunk"), f"action_form is {action_form}; use frame or chunk.")
        kinds = get_args(Normalization)
        require(normalization in (None, *kinds), f"normalization is {normalization}; use {', '.join(kinds)}.")
        files = open_policy(str(pretrained)) if pretrained else None
        if files:  # what is not given is as in that model
            kwargs = files.with_parts(kwargs) | {"objective": kwargs.get("objective") or files.part("objective")}
            normalization = normalization or files.arguments.get("normalization")
            action_form = action_form or _action_settings(files.arguments)[1]
            warn_of_other_settings(files.arguments, {"use_tasks": use_tasks})
        super().__init__(
            conditioning=conditioning or Conditioning(text_dropout=0.0),
            pretrained=files.weights if files else pretrained,
            **kwargs,
        )
        self.action_form, self.normalization = action_form, normalization
        self.use_tasks, self.keep_statistics = use_tasks, keep_statistics
        projection = None if use_tasks else self._projection_layer()
        if projection is not None and pretrained:  # the one caption then goes through it once, and is small to store
            projection.requires_grad_(False)
        self.texts = TaskTexts(self.text_encoder)
        if projection is not None:
            self.net.text_is_projected = True  # type: ignore[assignment]
        if files:
            self.adopt(files)
        elif pretrained and (robot := bridge_robot(self.net)):
            self.robot, self._is_borrowed, self._has_released_layers = robot, True, True

    def init_args(self) -> dict[str, Any]:
        return {**super().init_args(), "normalization": self.normalization}

    # The robot

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self._has_released_layers and self._is_borrowed and isinstance(data, HasRobot):
            self._robot = None  # its files settle no more than the layers' widths
            if data.robot.relative_poses != "euler" and not self._resumes():
                log.warning("the start weights learnt Bridge's actions. For the like, set --data.relative_poses euler.")
        super().setup(stage)

    def _predicted(self) -> dict[str, Any]:
        return {"normalization": self._normalization(), "use_tasks": self.use_tasks}

    def _normalization(self) -> str:
        return self.normalization or ("none" if self.robot.relative_poses == "euler" else "range")

    def _fit_robot(self, has_rollouts: bool) -> None:
        robot, step = self.robot, self.tokenizer.temporal
        problem = f"data.chunk_size is {robot.chunk_size}, and the tokenizer takes frames in groups of {step}"
        require(robot.chunk_size % step == 0, f"{problem}. Use a multiple of that.")
        try:
            self.check_size(*robot.clip_size)
        except InputError as error:
            cameras = f"{robot.grid[0]} x {robot.grid[1]} camera(s) of data.height x data.width"
            raise InputError(f"{error} A clip has 1 + data.chunk_size frames, each of {cameras}.") from error
        self._fit_network()

    def _fit_network(self) -> None:
        if isinstance(self.net, SizesActionLayers):
            robot = self.robot
            numbers, frames = robot.chunk_actions * robot.action_width, robot.chunk_size // self.tokenizer.temporal
            self.net.take_actions(numbers, frames, self.action_form)

    def optional_weights(self, checkpoint: Any) -> set[str]:
        """A video model's run may be the start too."""
        then, sizes = _action_settings(stored_parts(checkpoint)), getattr(self.net, "config", {})
        now = [sizes.get("action_inputs"), sizes.get("action_form")]
        require(
            not self._is_starting or None in (*then, *now) or then == now,
            f"The action layers of init_from take {then[0]} numbers for each {then[1]}, and this model's {now[0]} for "
            f"each {now[1]}. Use its --model.action_form and data, or give its export as --model.pretrained.",
        )
        new = {f"net.{name}" for name in self._network.added_weights() if name.startswith("action_")}
        return super().optional_weights(checkpoint) | (new if self._is_starting else set())

    def _name_of_base(self) -> str | None:
        release = release_with_actions(self.net) if self._has_released_layers else None
        return release or super()._name_of_base()

    def _scale(self, part: str) -> Scale | None:
        if (kind := self._normalization()) == "none":
            return None
        if self._scales is None or self._scales[0] is not self.robot or self._scales[1] != self.device:
            with torch.inference_mode(False):  # they may be made in validation, and used in training
                made = {p: Scale(self.robot, p, self.device, kind == "quantiles") for p in ("actions", "proprio")}
            self._scales = self.robot, self.device, made
        return self._scales[2][part]

    def _normalised(self, values: Tensor, part: str = "actions") -> Tensor:
        scale = self._scale(part)
        return values if scale is None else scale.normalised(values)

    # Text

    def _caption(self, task: str) -> str:
        return task if self.use_tasks else ""

    def adopt(self, files: PolicyFiles) -> None:
        """Tasks that were stored after Predict2.5's projection cannot share a batch with those that are not."""
        mixes = self.use_tasks and self.text_encoder and self._projection_layer() is not None
        super().adopt(files._replace(embeddings={}) if mixes else files)

    def _usual_captions(self) -> Sequence[str]:
        return [self._caption(task) for task in self.robot.tasks or [""]]

    def embed(self, captions: str | Sequence[str] | Tensor) -> Tensor:
        if isinstance(captions, Tensor):
            return super().embed(captions)
        captions = [captions] if isinstance(captions, str) else captions
        if self.text_encoder is None and not any(captions):
            sizes = getattr(self.net, "config", {})
            width = sizes.get("crossattn_proj_in_channels") or sizes.get("text_embed_dim", 1)
            return torch.zeros(len(captions), _EMPTY_TOKENS, width, device=self.device)
        if self.text_encoder and not self.use_tasks and captions[0] not in self.texts.known:
            self.texts.learn({captions[0]: self.texts.one(captions[0], self.device)})
            self.text_encoder.unload()  # there is no other caption, and it takes gigabytes
        return self.texts.embed(captions, self.device)

    def conditions(self, batch: Batch, count: int) -> tuple[Tensor, dict[str, Any]]:
        captions = [self._caption(task) for task in batch.get(contracts.CAPTION) or [""] * count]
        return super().conditions({**batch, contracts.CAPTION: captions, contracts.FPS: self.sample_fps()}, count)

    def _words_captions(self) -> bool:
        return False

    def sample_fps(self, fps: float | None = None) -> float:
        return fps or self.robot.frame_rate or _USUAL_FPS

    def _own_guidance(self, frames: int | None = None) -> float:
        """It steers by the text alone, as both of its branches get the actions."""
        return (self._own("guidance") or 0.0) if self.text_encoder else 0.0

    # Training

    def model_inputs(self, batch: Batch) -> ModelInputs:
        require(ACTIONS in batch, "The batch has no actions. An ActionModule trains on an EpisodeDataModule.")
        return self._inputs_for(self._encode(batch[contracts.VIDEO]), batch)

    def _inputs_for(self, latents: Tensor, batch: Batch) -> ModelInputs:
        text, extra = self.conditions(batch, len(latents))
        given_BT = (torch.arange(latents.shape[2], device=latents.device) == 0).expand(len(latents), -1)
        return ModelInputs(latents, text, given_BT, extra={**extra, ACTIONS: self._normalised(batch[ACTIONS])})

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """In validation also with another sample's actions, and the same noise."""
        if self.training or OTHER_ACTIONS not in batch or self.mode != FORWARD_DYNAMICS:
            return super().loss(batch)
        batch = {**batch, contracts.VIDEO: self._encode(batch[contracts.VIDEO])}
        own, other = super().loss(batch), super().loss({**batch, ACTIONS: batch[OTHER_ACTIONS]})
        names = {"loss": OTHER_LOSS, SAMPLE_LOSSES: OTHER_SAMPLE_LOSSES}
        return own | {name: other[key] for key, name in names.items() if key in other}

    def on_validation_end(self) -> None:
        trainer = self.trainer
        own, other = (trainer.callback_metrics.get(f"val/{name}") for name in ("loss", OTHER_LOSS))
        if own is None or other is None or not own > 0 or not trainer.is_global_zero or trainer.sanity_checking:
            return
        fact = f"another sample's actions, the loss is {float(other / own):.3f} times as large"
        if other < LEAST_RATIO * own and (trainer.global_step or trainer.state.fn != "fit"):
            remedy = "If that lasts, raise --data.frame_stride so that more moves, and check the actions' timing"
            log.warning(f"the model hardly follows its actions: with {fact}. {remedy}.")
        else:
            log.info(f"With {fact}")

    # Sampling

    def sample_size(self, frames: int | None, height: int | None, width: int | None) -> tuple[int, int, int]:
        raise InputError("This model needs a frame and actions. Use its `imagine`, or `cosmos sample --actions FILE`.")

    @torch.no_grad()
    def imagine(
        self,
        first: Any,
        actions: Any,
        *,
        task: str | Sequence[str] = "",
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
        dtype: Precision | None = None,
        compile: bool | None = None,
    ) -> Tensor:
        """What follows from any number of actions, as uint8 clips (B, 3, T, H, W) that start with `first`.

        Args:
            first: uint8 frames (B, 3, H, W) of the training size, with the cameras tiled.
            actions: (B, steps, action width), in the dataset's units.
            task: One, or one for each clip. It counts only with `use_tasks`.
            steps: Sampler steps. By default the model's own.
            guidance: Likewise.
            seed: Of the first chunk's noise. Each later one takes the next number.
            dtype: As in `generate`, like `compile`.
        """
        options: dict[str, Any] = {"task": task, "steps": steps, "guidance": guidance, "seed": seed}
        with self.inference(dtype, compile):
            chunks = list(self.imagine_chunks(first, actions, **options))
        return torch.cat([torch.as_tensor(first).to(chunks[0])[:, :, None], *chunks], dim=2)

    @torch.no_grad()
    def imagine_chunks(
        self, first: Any, actions: Any, *, task: str | Sequence[str] = "", seed: int = 0, **options: Any
    ) -> Iterator[Tensor]:
        """The new frames of `imagine`, a chunk at a time. Each goes on from the last picture of the one before."""
        require(self.mode == FORWARD_DYNAMICS, f"This model takes no actions: it was trained for {self.mode}.")
        frame, actions = self._checked(first, actions)
        if self._placed_by is None:
            self.configure_model()
        self._fast_path.drop()
        robot, tasks = self.robot, [task] * len(frame) if isinstance(task, str) else list(task)
        require(len(tasks) == len(frame), f"There are {len(tasks)} tasks for {len(frame)} frames. Give one for each.")
        for index, chunk in enumerate(actions.split(robot.chunk_actions, dim=1)):
            batch = {contracts.CAPTION: tasks, ACTIONS: self._padded(chunk)}
            clip = self._decoded(self._sampled(self._started(frame), batch, seed=seed + index, **options))
            frame = clip[:, :, -1]
            yield clip[:, :, 1 : 1 + chunk.shape[1] // robot.actions_per_frame]

    def _checked(self, first: Any, actions: Any) -> tuple[Tensor, Tensor]:
        """Without the last actions, if they are too few to reach another frame."""
        robot, frame = self.robot, torch.as_tensor(first, device=self.device)
        rows, size = torch.as_tensor(actions, device=self.device).float(), (3, *robot.clip_size[1:])
        require(
            frame.dtype == torch.uint8 and frame.shape[1:] == size,
            f"The first frames are {frame.dtype} {tuple(frame.shape)}; give uint8 (B, {', '.join(map(str, size))}).",
        )
        least, width = robot.actions_per_frame, robot.action_width
        require(
            rows.ndim == 3 and (len(rows), rows.shape[2]) == (len(frame), width) and rows.shape[1] >= least,
            f"The actions are {tuple(rows.shape)}; give ({len(frame)}, {least} or more steps, {width}).",
        )
        require(rows.isfinite().all(), "The actions hold NaN or infinity. Give finite numbers.")
        return frame, rows[:, : rows.shape[1] // least * least]

    def _padded(self, chunk_BKA: Tensor) -> Tensor:
        """With zeros, as NVIDIA does, only where those mean standing still. A target position is held instead."""
        filler = chunk_BKA[:, -1:] * (self.robot.relative_poses != "euler")
        return torch.cat([chunk_BKA, filler.expand(-1, self.robot.chunk_actions - chunk_BKA.shape[1], -1)], dim=1)

    def _started(self, frame_BCHW: Tensor) -> Tensor:
        """A clip's latents, of which only the first frame is known. The tokenizer is causal."""
        later = self.robot.chunk_size // self.tokenizer.temporal
        return torch.nn.functional.pad(self._encode(frame_BCHW[:, :, None]), (0, 0, 0, 0, 0, later))

    def _sampled(self, latents: Tensor, batch: Batch, **options: Any) -> Tensor:
        options = {"steps": None, "guidance": None, **options}
        return self.generate_latents(self._inputs_for(latents, batch), **options)

    def _decoded(self, latents: Tensor) -> Tensor:
        return self.tokenizer.decode(latents)

    @torch.no_grad()
    def generate_like(self, batch: Batch, *, prompts: Sequence[str] | None, count: int, **options: Any) -> Tensor:
        """Each true clip, with the predicted one to its right."""
        truth = batch[contracts.VIDEO]
        predicted = self._decoded(self._sampled(self._encode(truth), batch, **options))
        return torch.cat([truth, predicted], dim=-1)[:count]
