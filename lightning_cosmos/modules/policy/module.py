from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch, Mean
from lightning_cosmos.data.episodes.task_embeddings import read_task_embeddings
from lightning_cosmos.diffusion import Conditioning, Objective, PolicyEDM
from lightning_cosmos.errors import InputError, listed, log, require
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.modules.policy.augmentation import DRAWS, Augmentation, uniform_draws
from lightning_cosmos.modules.policy.description import DescribesRobot
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.modules.policy.frames import Frames
from lightning_cosmos.modules.policy.layout import POLICY, LossMasks, slots_of
from lightning_cosmos.modules.policy.tasks import TaskTexts
from lightning_cosmos.networks.fast.matrices import Shortcuts
from lightning_cosmos.robot import ACTIONS, IS_VALUE_SAMPLE, IS_WORLD_MODEL_SAMPLE


class PolicyModule(DescribesRobot):
    """Trains a robot policy as Cosmos Policy does. It also takes `DiffusionModule`'s arguments.

    The state, a chunk of actions, the future and its value are latent frames beside those of the cameras. `pretrained`
    may be a video model, one of NVIDIA's released policies, or a policy export. A policy's network, encoders,
    objective, augmentation and settings for acting are then the defaults.

    Args:
        objective: By default `PolicyEDM`.
        conditioning: Only its `text_dropout` is used. By default there is none.
        future_state: Also predict the state at the end of the chunk.
        future_pictures: Likewise, each camera's picture.
        value: Likewise, the discounted chance of success, which planning needs.
        augmentation: By default that of Cosmos Policy.
        action_loss_multiplier: The weight of the action frame in the loss.
        mask_current_state_action_for_value_prediction: In value samples, hide the present and the action: V(s').
        mask_future_state_for_qvalue_prediction: In value samples, hide the future: Q(s, a).
        mask_loss_for_action_future_state_prediction: Score only the action in policy samples, only the future in
            world-model samples, and only the value in value samples.
        task_embeddings: A `t5_embeddings.pkl`, whose instructions then need no text encoder.
        keep_statistics: When starting from a policy of the same widths, normalise as it did, not by the new data.
        execute_steps: Actions of a chunk to carry out before predicting again. By default all.
        sampler_steps: Sampler steps of one prediction. By default 5.
        jpeg_quality: When acting, compress pictures as the training data was.
    """

    _frames: Frames | None = None

    def __init__(
        self,
        *,
        objective: Objective | None = None,
        conditioning: Conditioning | None = None,
        pretrained: str | None = None,
        future_state: bool = True,
        future_pictures: bool = True,
        value: bool = True,
        augmentation: Augmentation | None = None,
        action_loss_multiplier: float = 1.0,
        mask_current_state_action_for_value_prediction: bool = False,
        mask_future_state_for_qvalue_prediction: bool = False,
        mask_loss_for_action_future_state_prediction: bool = False,
        task_embeddings: str | None = None,
        keep_statistics: bool = True,
        execute_steps: int | None = None,
        sampler_steps: int | None = None,
        jpeg_quality: int | None = None,
        **kwargs: Any,
    ) -> None:
        hidden = (mask_current_state_action_for_value_prediction, mask_future_state_for_qvalue_prediction)
        require(not all(hidden), "With the present, the action and the future all masked, nothing is left. Mask less.")
        require(action_loss_multiplier > 0, f"action_loss_multiplier is {action_loss_multiplier}; use more than 0.")
        require(all(n is None or n >= 1 for n in (sampler_steps, execute_steps)), "Steps must be 1 or more.")
        require(jpeg_quality is None or 1 <= jpeg_quality <= 100, f"jpeg_quality is {jpeg_quality}; use 1 to 100.")
        files = open_policy(str(pretrained)) if pretrained else None
        if files:  # what is not given is as in that policy
            require(not files.mode, f"{pretrained} is an ActionModule's export. Train it with that class.")
            objective, augmentation = objective or files.part("objective"), augmentation or files.part("augmentation")
            kwargs = files.with_parts(kwargs)
        super().__init__(
            objective=objective or PolicyEDM(),
            conditioning=conditioning or Conditioning(text_dropout=0.0),
            pretrained=files.weights if files else pretrained,
            **kwargs,
        )
        self.future_state, self.future_pictures, self.value = future_state, future_pictures, value
        self.augmentation = augmentation or Augmentation()
        self._masks = LossMasks(*hidden, mask_loss_for_action_future_state_prediction, action_loss_multiplier)
        self.keep_statistics = keep_statistics
        earlier = files.arguments if files else {}
        self.execute_steps = execute_steps or earlier.get("execute_steps")
        self.sampler_steps = sampler_steps or earlier.get("sampler_steps") or 5
        self.jpeg_quality = jpeg_quality or earlier.get("jpeg_quality")
        self.texts = TaskTexts(self.text_encoder)
        if files:
            self.adopt(files)
            changes = [name for name, now in self._predicted().items() if earlier.get(name, True) != now]
            changes += ["objective"] * (self.objective != (files.part("objective") or PolicyEDM()))
            if changes:
                log.warning(f"{listed(changes)}: not as in the policy that this starts from, so it has to relearn.")
        if task_embeddings:
            self.texts.learn(read_task_embeddings(task_embeddings))

    @property
    def frames(self) -> Frames:
        if self._frames is None or self._frames.robot is not self.robot or self._frames.device != self.device:
            slots = slots_of(self.robot, blank=self.tokenizer.temporal > 1, **self._predicted())
            self._frames = Frames(self.robot, slots, self.tokenizer, self._masks, self.device)
        return self._frames

    def _predicted(self) -> dict[str, bool]:
        return {"future_state": self.future_state, "future_pictures": self.future_pictures, "value": self.value}

    def _fit_robot(self, has_rollouts: bool) -> None:
        require(
            not has_rollouts or self.frames.slots[-1].part != "action",
            "Rollouts teach the future and the value, and this policy predicts neither. Leave the rollouts out.",
        )
        self.check_size(1, self.robot.height, self.robot.width)
        count, most = len(self.frames.slots), self._network.size_limits()[1][0]
        require(count <= most, f"This policy has {count} frames, and its network takes {most}. Use fewer cameras.")

    @property
    def acts_only(self) -> bool:
        """Whether a policy sample learns nothing but its action."""
        return self._masks.one_part_each

    def init_args(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("augmentation", "execute_steps", "sampler_steps", "jpeg_quality")}
        return {**super().init_args(), **own, "task_embeddings": None}

    def embed(self, captions: str | Sequence[str] | Tensor) -> Tensor:
        if isinstance(captions, Tensor):
            return super().embed(captions)
        return self.texts.embed([captions] if isinstance(captions, str) else captions, self.device)

    def model_inputs(self, batch: Batch) -> ModelInputs:
        require(ACTIONS in batch, "The batch has no actions. A PolicyModule trains on an EpisodeDataModule.")
        frames, pictures, draws, state_noise = self.frames, batch[contracts.VIDEO], None, None
        shape = (len(frames.places("picture", "future_picture")), self.robot.height, self.robot.width)
        require(pictures.shape[2:] == shape, f"The batch's pictures are {tuple(pictures.shape[2:])}, not {shape}.")
        if self.training:
            numbers = (1 + self.robot.past_states) * self.robot.state_width if self.augmentation.state_noise else 0
            draws = uniform_draws(self._seeds(batch, len(pictures)), DRAWS + numbers, self.device)
            state_noise = self.augmentation.state_noise * 2**0.5 * draws[:, DRAWS:].erfinv() if numbers else None
        latents = frames.encoded(self.augmentation.pictures(pictures, None if draws is None else draws[:, :DRAWS]))
        return self.inputs_for(frames.inject(latents, batch, state_noise), batch, self._kinds(batch))

    def inputs_for(self, latents: Tensor, batch: Batch, kinds: Tensor | int) -> ModelInputs:
        """With the frames given and scored as in that kind of sample."""
        text, extra = self.conditions(batch, len(latents))
        extra |= {"slots": self.frames.slots} if self._network.reads_slots else {}
        given, weights = (table[kinds].expand(len(latents), -1) for table in self.frames.tables[:2])
        return ModelInputs(latents, text, given, weights, extra)

    def observed(self, batch: Batch, to_decode: bool) -> tuple[Tensor, Tensor]:
        """The latents of a batch's past and present, and those from before injection, which decoding needs."""
        frames = self.frames
        pictures = self.augmentation.pictures(batch[contracts.VIDEO][:, :, : len(frames.places("picture"))], None)
        # The tokenizer is causal, so the frames after those that are needed can stay out.
        plain = frames.encoded(pictures, min(frames.places("future_picture" if to_decode else "action")))
        return frames.inject(plain.clone(), batch), plain

    @torch.no_grad()
    def predict_actions(self, batch: Batch, steps: int | None = None) -> Tensor:
        """A chunk for each step of a batch, (B, chunk, action width), in the dataset's units."""
        latents, _ = self.observed(batch, False)
        inputs, seeds = self.inputs_for(latents, batch, POLICY), self._seeds(batch, len(latents))
        return self.frames.vector(self.generate_latents(inputs, steps or self.sampler_steps, seed=seeds), "action")

    def _training_shortcuts(self) -> Shortcuts:
        """The blank, the state and the pictures are given in every sample. A subclass may score them all the same."""
        wants_speed = type(self) is PolicyModule and (self.compile_blocks or self.cuda_graphs)
        unread = self._unread(self.frames.tables.always_given, len(self.frames.slots)) if wants_speed else 0
        is_patched = not vars(self).keys().isdisjoint(("loss", "model_inputs"))
        return Shortcuts(unread if unread and not is_patched and self._network.takes_shortcuts() else 0)

    def _kinds(self, batch: Batch) -> Tensor:
        none = torch.zeros(len(batch[ACTIONS]), dtype=torch.long, device=self.device)
        return none + batch.get(IS_WORLD_MODEL_SAMPLE, 0) + 2 * batch.get(IS_VALUE_SAMPLE, 0)

    def _shaped_noise(self, normals: Tensor, latents: Tensor) -> Tensor:
        noise = super()._shaped_noise(normals, latents)
        return self.frames.with_tiled_noise(noise) if self._network.reads_slots else noise

    def _scores(self, batch: Batch, *arguments: Any) -> dict[str, Any]:
        if type(self.objective).losses is not Objective.losses:  # it may have no errors for each frame
            return super()._scores(batch, *arguments)
        *problem, weights_BT = arguments
        errors, tables = self.objective.errors(*problem), self.frames.tables
        shares_GBT = tables.metric_shares[:, self._kinds(batch)]
        samples_G = shares_GBT.sum((1, 2))
        scores: dict[str, Any] = {}
        for name in ("mse_loss", "l1_loss"):
            if (error_BT := errors.pop(name, None)) is not None:
                means_G = (shares_GBT * error_BT.detach()).sum((1, 2)) / samples_G
                rows = zip(tables.metric_names, means_G.unbind(), samples_G.unbind(), strict=True)
                scores |= {f"{group}_{name}": Mean(mean, samples) for group, mean, samples in rows}
        return self.objective.means(errors, weights_BT) | scores

    def _latent_size(self, batch: Batch) -> tuple[int, ...]:
        return self.frames.size

    def sample_size(self, frames: int | None, height: int | None, width: int | None) -> tuple[int, int, int]:
        raise InputError("This is a robot policy, which makes no clips. Use `cosmos rollout`, or robots.load_policy.")

    @torch.no_grad()
    def generate_like(self, batch: Batch, *, prompts: Sequence[str] | None, count: int, **options: Any) -> Tensor:
        """Two frames for each sample: its cameras side by side, now and as the policy imagines them after a chunk."""
        frames, cameras = self.frames, len(self.robot.cameras)
        latents, plain = self.observed(batch, self.future_pictures)
        inputs = self.inputs_for(latents, batch, POLICY)
        sampled = self.generate_latents(inputs, self.sampler_steps, seed=options.get("seed", 0))
        parts = ("picture", "future_picture")[: 1 + self.future_pictures]
        views = [torch.cat(frames.decoded(sampled, plain, part)[:, :, -cameras:].unbind(2), -1) for part in parts]
        return torch.stack(views, 2)[:count]
