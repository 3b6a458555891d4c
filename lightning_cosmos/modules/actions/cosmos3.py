import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch
from lightning_cosmos.diffusion import Cosmos3Flow, Objective
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.modules.actions.action_frames import ActionFrames
from lightning_cosmos.modules.actions.cosmos3_robots import DOMAINS, Viewpoint, action_caption, canvas_for
from lightning_cosmos.modules.actions.module import ActionModule
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.modules.policy.description import warn_of_other_settings
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.networks import Cosmos3DiT
from lightning_cosmos.networks.cosmos3.files import OF_THE_ACTIONS
from lightning_cosmos.robot import ACTIONS, FORWARD_DYNAMICS, INVERSE_DYNAMICS, POLICY, PROPRIO, Robot

Mode = Literal["forward_dynamics", "inverse_dynamics", "policy"]

_USUAL_STEPS, _LOSS_SCALE = 30, 10.0
_UNUSED_HEADS = {FORWARD_DYNAMICS: "action_proj_out", INVERSE_DYNAMICS: "proj_out"}


class Cosmos3ActionModule(ActionModule):
    """Trains Cosmos 3 on a robot's clips, with a token for each action. It takes `ActionModule`'s arguments too.

    If `pretrained` is an export of this class, `domain`, `viewpoint` and `tier` are by default that model's.

    Args:
        mode: `forward_dynamics` predicts the video from its first frame and the actions, `inverse_dynamics` the actions
            from the video, and `policy` both from the first frame.
        objective: By default `Cosmos3Flow` with a `loss_scale` of 10.
        domain: Which of the network's sets of action layers to train: a number, or a name such as `droid`, `bridge`,
            `libero` or `pusht`. By default the last, which no released robot has.
        viewpoint: What the caption says of the camera. By default `concat_view` for several, else `ego_view`.
        tier: 256, 480 or 720: pad frames to that tier's size before the VAE, as NVIDIA does. By default they are not.
        use_tasks: Put the episode's task in the caption.
        use_state: A policy is given the robot's state, if the data has one.
        action_weight: Of the actions' loss, beside the video's.
        action_lr_multiplier: The action layers learn at so many times the optimizer's rate.
        restart_action_layers: Start them at random, not as in `pretrained`. By default so for a new policy.
        execute_steps: Actions of a policy's chunk to carry out before predicting again. By default all.
    """

    jpeg_quality = None
    _noun = "model"

    def __init__(
        self,
        *,
        mode: Mode = "forward_dynamics",
        objective: Objective | None = None,
        pretrained: str | None = None,
        domain: int | str | None = None,
        viewpoint: Viewpoint | None = None,
        tier: Literal[256, 480, 720] | None = None,
        use_tasks: bool = True,
        use_state: bool = True,
        action_weight: float = 1.0,
        action_lr_multiplier: float = 5.0,
        restart_action_layers: bool | None = None,
        execute_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        require(mode in get_args(Mode), f"mode is {mode}; use {', '.join(get_args(Mode))}.")
        require(
            viewpoint in (None, *get_args(Viewpoint)), f"viewpoint is {viewpoint}; use {listed(get_args(Viewpoint))}."
        )
        require(tier in (None, 256, 480, 720), f"tier is {tier}; use 256, 480, 720 or null.")
        require(min(action_weight, action_lr_multiplier) > 0, "action_weight and action_lr_multiplier must be above 0.")
        require(execute_steps is None or execute_steps >= 1, f"execute_steps is {execute_steps}; use 1 or more.")
        require(not kwargs.get("action_form"), "Cosmos 3 has a token for each action. Leave action_form out.")
        if pretrained and kwargs.get("net") is None:
            kwargs["net"] = Cosmos3DiT.from_pretrained(str(pretrained), action_gen=True, meta_init=True)
        has_layers = isinstance(kwargs.get("net"), Cosmos3DiT) and kwargs["net"].config["action_gen"]
        require(has_layers, "This module needs `pretrained` Cosmos 3, or as `net` a Cosmos3DiT with action_gen true.")
        objective = objective or Cosmos3Flow(loss_scale=_LOSS_SCALE)
        super().__init__(objective=objective, pretrained=pretrained, use_tasks=use_tasks, **kwargs)
        require(not getattr(self.text_encoder, "system_prompt", False), "Actions take no system_prompt. Turn it off.")
        self.mode, self.imitates = mode, mode == POLICY
        files = open_policy(str(pretrained)) if pretrained else None
        earlier = files.arguments if files else {}
        warn_of_other_settings(earlier, {"use_state": use_state})
        domain = earlier.get("domain") if domain is None else domain
        self.viewpoint, self.tier = viewpoint or earlier.get("viewpoint"), tier or earlier.get("tier")
        self.use_state, self.execute_steps = use_state, execute_steps
        self.action_weight, self.action_lr_multiplier = action_weight, action_lr_multiplier
        is_new_policy = mode == POLICY and not (files and files.mode == POLICY)
        self.restart_action_layers = is_new_policy if restart_action_layers is None else restart_action_layers
        count = self._sizes["num_embodiment_domains"]
        number = count - 1 if domain is None else DOMAINS.get(domain) if isinstance(domain, str) else domain
        require(number in range(count), f"domain is {domain}; use 0 to {count - 1}, or one of {', '.join(DOMAINS)}.")
        self.domain = int(number or 0)
        if mode in _UNUSED_HEADS:  # weight decay would wear it away, and DDP would wait for its gradients
            self.net.get_submodule(_UNUSED_HEADS[mode]).requires_grad_(False)

    def init_args(self) -> dict[str, Any]:
        return {**super().init_args(), "domain": self.domain, "viewpoint": self.viewpoint, "tier": self.tier}

    @property
    def _sizes(self) -> dict[str, Any]:
        return self.net.config  # type: ignore[return-value]

    # The robot

    @property
    def _state_rows(self) -> int:
        return int(self.mode == POLICY and self.use_state and bool(self.robot.state))

    @property
    def observed_robot(self) -> Robot:
        """Without a state that it is not given."""
        return self.robot if self._state_rows else dataclasses.replace(self.robot, state={})

    @property
    def _frames(self) -> ActionFrames:
        robot = self.robot
        latent_frames = 1 + robot.chunk_size // self.tokenizer.temporal
        return ActionFrames(latent_frames, robot.chunk_size, robot.actions_per_frame * robot.action_width)

    def _predicted(self) -> dict[str, Any]:
        own = {"domain": self.domain, "viewpoint": self.viewpoint, "tier": self.tier, "use_state": self.use_state}
        return super()._predicted() | own

    def _fit_robot(self, has_rollouts: bool) -> None:
        problem = "A Cosmos 3 policy would imitate the rollouts too"
        require(not (has_rollouts and self.imitates), f"{problem}. Set --data.rollout_fraction 0, or leave them out.")
        super()._fit_robot(has_rollouts)

    def _fit_network(self) -> None:
        robot, most, step = self.robot, self._sizes["action_dim"], self.tokenizer.temporal
        problem = f"A frame has {robot.actions_per_frame} action(s) of {robot.action_width} numbers, and a token holds"
        require(self._frames.width <= most, f"{problem} {most}. Lower --data.frame_stride, or choose --data.actions.")
        problem = f"The state has {robot.state_width} numbers, and a token holds {most}"
        require(robot.state_width * self._state_rows <= most, f"{problem}. Choose --data.state.")
        problem = f"The tokenizer joins {step} frame(s), so actions would lie beside the wrong ones"
        require(self._sizes["temporal_compression"] == step, f"{problem}. Set --model.net.temporal_compression {step}.")
        canvas_for(*robot.clip_size[1:], self.tier)
        if not robot.fps and self.global_rank == 0:
            log.info(f"The data has no frame rate, so the model is told {self.sample_fps():g} frames a second.")

    def load_start_weights(self) -> None:
        super().load_start_weights()
        if self.restart_action_layers and self.pretrained and not self.init_from:
            self.net.reset_parameters([name for name, _ in self._action_weights()])  # type: ignore[operator]

    def _action_weights(self) -> list[tuple[str, nn.Parameter]]:
        named = self.net.named_parameters()
        return [(name, weight) for name, weight in named if name.startswith(OF_THE_ACTIONS) and weight.requires_grad]

    def _new_optimizer(self, parameters: list[Any]) -> Optimizer:
        own = {id(weight) for _, weight in self._action_weights()}
        groups = [[weight for weight in parameters if (id(weight) in own) == is_own] for is_own in (False, True)]
        if not all(groups):
            return super()._new_optimizer(parameters)
        optimizer = super()._new_optimizer([{"params": group} for group in groups])
        optimizer.param_groups[1]["lr"] = optimizer.param_groups[1]["lr"] * self.action_lr_multiplier
        return optimizer

    # Inputs

    def _caption(self, task: str) -> str:
        frames, *size = self.robot.clip_size
        viewpoint = self.viewpoint or ("concat_view" if len(self.robot.cameras) > 1 else "ego_view")
        canvas = canvas_for(size[0], size[1], self.tier)
        return action_caption(super()._caption(task), viewpoint, frames, self.sample_fps(), *canvas)

    def _encode(self, clips: Tensor) -> Tensor:
        (C, T, H, W), scale = clips.shape[1:], self.tokenizer.spatial
        if clips.dtype != torch.uint8 or (canvas := canvas_for(H, W, self.tier)) == (H, W):
            return super()._encode(clips)
        margins = (0, canvas[1] - W, 0, canvas[0] - H)
        how = "reflect" if margins[1] < W and margins[3] < H else "replicate"
        padded = F.pad(clips.flatten(1, 2).half(), margins, how).byte().unflatten(1, (C, T))
        return super()._encode(padded)[..., : H // scale, : W // scale]

    def _inputs_for(self, latents: Tensor, batch: Batch) -> ModelInputs:
        """Without actions in the batch, their frames are zeros."""
        (text, extra), frames, B = self.conditions(batch, len(latents)), self._frames, len(latents)
        shape = (B, frames.rows, frames.width)
        actions = self._normalised(batch[ACTIONS]).reshape(shape) if ACTIONS in batch else latents.new_zeros(shape)
        extra |= {"state": self._normalised(batch[PROPRIO], "proprio")} if self._state_rows else {}
        if self.mode == FORWARD_DYNAMICS:
            extra, weights = extra | {ACTIONS: actions}, None
        else:
            latents = frames.joined(latents, actions)
            weights = frames.weights(latents, self._state_rows, self.action_weight)
        given = frames.video_frames if self.mode == INVERSE_DYNAMICS else 1
        given_BT = (torch.arange(latents.shape[2], device=latents.device) < given).expand(B, -1)
        return ModelInputs(latents, text, given_BT, weights, extra)

    def _denoiser(self) -> Callable[..., Tensor]:
        return self._frames.denoiser(self.net, self._sizes["action_dim"], self.domain, self.mode != FORWARD_DYNAMICS)

    def _shaped_noise(self, normals: Tensor, latents: Tensor) -> Tensor:
        noise = super()._shaped_noise(normals, latents)
        return noise if self.mode == FORWARD_DYNAMICS else self._frames.joined(*self._frames.apart(noise))

    def _scores(self, batch: Batch, *arguments: Any) -> dict[str, Any]:
        if self.mode != POLICY or type(self.objective).losses is not Objective.losses:
            return super()._scores(batch, *arguments)
        *problem, weights_BT = arguments
        errors, T = self.objective.errors(*problem), self._frames.video_frames
        shares_BT = errors["loss"].detach() * weights_BT / weights_BT.numel()
        parts = {"vision_loss": shares_BT[:, :T].sum(), "action_loss": shares_BT[:, T:].sum()}
        return self.objective.means(errors, weights_BT) | parts

    # Sampling

    def _own_guidance(self, frames: int | None = None) -> float:
        return getattr(self.objective, "guidance", None) or 0.0

    def _own_steps(self, frames: int | None = None) -> int:
        return getattr(self.objective, "sampling_steps", None) or _USUAL_STEPS

    @property
    def sampler_steps(self) -> int:
        return self._own_steps()

    def _decoded(self, latents: Tensor) -> Tensor:
        return super()._decoded(latents[:, :, : self._frames.video_frames])

    @torch.no_grad()
    def act(self, batch: Batch, seeds: Sequence[int], steps: int | None, imagine: bool) -> tuple[Tensor, Tensor | None]:
        """A chunk of actions in the dataset's units and, if asked, its clip. A policy sees only the first frame."""
        require(self.mode != FORWARD_DYNAMICS, "This model predicts no actions: its mode is forward_dynamics.")
        video, robot, scale = batch[contracts.VIDEO], self.robot, self._scale("actions")
        latents = self._started(video[:, :, 0]) if self.mode == POLICY else self._encode(video)
        seen = {key: value for key, value in batch.items() if key != ACTIONS}
        sampled = self._sampled(latents, seen, seed=list(seeds), steps=steps)
        actions = self._frames.apart(sampled)[1].reshape(len(video), robot.chunk_actions, robot.action_width)
        return actions if scale is None else scale.restored(actions), self._decoded(sampled) if imagine else None

    def predict_actions(self, batch: Batch, steps: int | None = None) -> Tensor:
        """A chunk for each clip of a batch, (B, steps, action width), in the dataset's units."""
        return self.act(batch, self._seeds(batch, len(batch[contracts.VIDEO])), steps, imagine=False)[0]

    def infer_actions(self, video: Any, *, task: str = "", steps: int | None = None, seed: int = 0) -> Tensor:
        """The actions between the frames of any number, (B, steps, action width), in the dataset's units.

        Args:
            video: uint8 (B, 3, T, H, W) of the training size and frame rate, with the cameras tiled.
            task: What the robot does in it.
            steps: Sampler steps. By default the model's own.
            seed: Of the noise.
        """
        require(self.mode == INVERSE_DYNAMICS, f"This needs the mode inverse_dynamics, and the model's is {self.mode}.")
        clips, (length, *size) = torch.as_tensor(video, device=self.device), self.robot.clip_size
        require(
            clips.dtype == torch.uint8 and [*clips.shape[1:2], *clips.shape[3:]] == [3, *size] and clips.shape[2] > 1,
            f"The video is {clips.dtype} {tuple(clips.shape)}; give uint8 (B, 3, 2 or more, {size[0]}, {size[1]}).",
        )
        (B, _, T), chunks = clips.shape[:3], []
        with self.inference():
            for start in range(0, T - 1, length - 1):
                part = clips[:, :, torch.arange(start, start + length).clamp(max=T - 1)]
                seeds = [contracts.derive_seed(seed, start, row) for row in range(B)]
                chunks.append(self.act({contracts.VIDEO: part, contracts.CAPTION: [task] * B}, seeds, steps, False)[0])
        return torch.cat(chunks, dim=1)[:, : (T - 1) * self.robot.actions_per_frame]
