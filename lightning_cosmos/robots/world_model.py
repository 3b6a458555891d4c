"""A trained world model as a Gymnasium environment."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_cosmos import contracts, storage
from lightning_cosmos.data.episodes.clips import untiled
from lightning_cosmos.errors import listed, log, optional_import, require
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.networks.fast.sampling import SamplingPath
from lightning_cosmos.robot import FORWARD_DYNAMICS, PROPRIO, TASK
from lightning_cosmos.robots.policy import Policy
from lightning_cosmos.robots.state_model import StateModel
from lightning_cosmos.runs.contenders import contenders
from lightning_cosmos.runs.held_out_episodes import held_out_episodes
from lightning_cosmos.runs.loading import usable_device

gymnasium: Any = optional_import("gymnasium", "robots")

Outcome = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]

_GOOD_FIT = 0.8


class WorldModelEnv(gymnasium.Env):
    """A world model as a Gymnasium environment. Each episode starts from the first frame of a held-out one.

    Observations have the dataset's feature names, and actions its units. The reward is always 0. The state is not the
    model's: it is estimated from the actions. Seeds that count up go through the held-out episodes in turn, and
    `reset(options={"episode": NAME})` chooses one.

    Args:
        run: A run folder, a checkpoint or an export of an `ActionModule`, or one of NVIDIA's action-conditioned models.
        data_root: The episodes to start from. By default the run's data.
        max_steps: Of an episode. By default as many as the recorded one has.
        steps: Sampler steps. By default the model's own.
        device: By default the GPU, if there is one.
        dtype: The network's precision. By default bfloat16 on a GPU, else float32.
        ema: Use a checkpoint's EMA weights, if it has them.
        pretrained: Where the base model and its encoders are now, if they have moved.
    """

    def __init__(
        self,
        run: storage.Location,
        *,
        data_root: storage.Location | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        device: str | None = None,
        dtype: Precision | None = None,
        ema: bool = True,
        pretrained: storage.Location | None = None,
    ) -> None:
        require(max_steps is None or max_steps >= 1, f"max_steps is {max_steps}; use 1 or more.")
        place = usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        (source,) = contenders([run], ema, pretrained)
        problem = f"{storage.redact(source.name)} is no world model that follows actions"
        require(source.mode == FORWARD_DYNAMICS, f"{problem}. Train one with `cosmos fit --config action_quickstart`.")
        remedy = """Give data_root, on the command line as --env_args '{"data_root": "DIR"}'"""
        require(data_root or source.config, f"{storage.redact(source.name)} does not say where its data is. {remedy}")
        module: Any = source.open()
        self.module = module.to(place)
        self._episodes = held_out_episodes(source, self.module, data_root)
        self.robot = robot = self._episodes.clips.robot
        self._states = StateModel(self._episodes.clips)
        self._max_steps, self._sampler_steps, self._dtype, self._path = max_steps, steps, dtype, SamplingPath()
        spaces, seen = gymnasium.spaces, self.module.robot.statistics or robot.statistics
        self.action_space = spaces.Box(*(np.array(seen[f"actions_{end}"], "f4") for end in ("min", "max")))
        tasks = [episode.task for _, episode in self._episodes.clips.recordings]
        fields = {camera: spaces.Box(0, 255, (robot.height, robot.width, 3), np.uint8) for camera in robot.cameras}
        fields |= {name: spaces.Box(-np.inf, np.inf, (width,)) for name, width in robot.state.items()}
        text = spaces.Text(max(map(len, tasks)) + 1, min_length=0, charset=frozenset(" ".join(["", *set(tasks)])))
        self.observation_space = spaces.Dict({**fields, TASK: text})
        self._pending: list[np.ndarray] | None = None  # the actions since the frame that the present chunk starts from

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        clips, indices = self._episodes
        self._seed, number = self.np_random.integers(1 << 62, size=2).tolist()
        chosen = (options or {}).get("episode", (number if seed is None else seed) % len(indices))
        start = clips.clip(index := self._episodes.find(chosen), 0, 0)
        self._start, self._state = start[contracts.VIDEO][:, 0], start[PROPRIO][0].numpy()
        self._task, self._pending = start[contracts.CAPTION], []
        self._steps_left = self._max_steps or clips.length(index) * self.robot.actions_per_frame
        return self._observation(self._start), {"episode": clips.name(index)}

    def step(self, action: Any) -> Outcome:
        return self.step_chunk([action])[0]

    def step_chunk(self, actions: Sequence[Any]) -> list[Outcome]:
        """As `step` for each action, but it samples once for each of the model's chunks.

        The pictures are those of `step` at a chunk's end. Within it they differ a little, as later actions are known.
        """
        require(self._pending is not None, "Call reset() before the first step.")
        rows, outcomes = [np.asarray(action, np.float32) for action in actions], list[Outcome]()
        for row in rows:
            fits = row.shape == self.action_space.shape and np.isfinite(row).all()
            require(fits, f"The action is {row!r:.80}; give {self.robot.action_width} finite numbers.")
        while rows:
            room = self.robot.chunk_actions - len(self._pending or ())
            outcomes += self._advance(rows[:room])
            del rows[:room]
        return outcomes

    def _advance(self, actions: list[np.ndarray]) -> list[Outcome]:
        """A chunk is sampled again from its start, with the same noise, as more of its actions become known."""
        before, outcomes = self._pending or [], list[Outcome]()
        known, frames = [*before, *actions], self._start[:, None]
        if len(known) >= self.robot.actions_per_frame:
            options = {"task": self._task, "seed": self._seed, "steps": self._sampler_steps}
            with self.module.inference(self._dtype, path=self._path):
                frames = self.module.imagine(self._start[None], np.stack(known)[None], **options)[0].cpu()
        for count, action in enumerate(actions, len(before) + 1):
            self._state, self._steps_left = self._states.after(self._state, action), self._steps_left - 1
            observation = self._observation(frames[:, count // self.robot.actions_per_frame])
            outcomes.append((observation, 0.0, False, self._steps_left <= 0, {}))
        self._pending = known
        if len(known) == self.robot.chunk_actions:
            self._start, self._pending, self._seed = frames[:, -1], [], self._seed + 1
        return outcomes

    def _observation(self, frame_CHW: torch.Tensor) -> dict[str, Any]:
        parts = np.split(self._state.copy(), np.cumsum(list(self.robot.state.values()), dtype=int)[:-1])
        state = dict(zip(self.robot.state, parts, strict=False))
        return {**untiled(frame_CHW.numpy(), self.robot), **state, TASK: self._task}


def world_for(policy: Policy, run: storage.Location, arguments: Mapping[str, Any]) -> Callable[[], WorldModelEnv]:
    """Makes environments that share one model, on the policy's device."""
    known = list(inspect.signature(WorldModelEnv.__init__).parameters)[2:]
    odd = [name for name in arguments if name not in known]
    require(not odd, f"--env_args has {listed(odd)}, and a world model takes {listed(known, 12)}.")
    env = WorldModelEnv(run, **{"device": str(policy.module.device), **arguments})
    own, theirs = env.robot, policy.robot
    kinds = [
        f"{robot.relative_poses} poses" if robot.relative_poses else f"{robot.action_width} recorded numbers"
        for robot in (theirs, own)
    ]
    is_bridge = own.relative_poses == "euler" and env._episodes.clips.has_poses_as_actions
    require(
        own.action_width == theirs.action_width and (own.relative_poses == theirs.relative_poses or is_bridge),
        f"The policy's actions are {kinds[0]}, and the world model's {kinds[1]}. Train both on the same actions.",
    )
    if own.action_features and theirs.action_features not in ([], own.action_features):
        log.warning(f"the policy learnt {listed(theirs.action_features)}, the model {listed(own.action_features)}.")
    if own.action_rate and theirs.action_rate not in (None, own.action_rate):
        log.warning(f"the policy acts {theirs.action_rate:g} times a second, and the model takes {own.action_rate:g}.")
    if theirs.state and env._states.explained < _GOOD_FIT:
        log.warning(
            f"the state is estimated from the actions, which gets only {max(env._states.explained, 0):.0%} of its "
            "changes. A policy that trained with --data.state '[]' would not depend on that."
        )
    return lambda: copy.copy(env)
