"""`cosmos sample` with a world model: from a frame and actions, beside the true video where there is one."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos import contracts, storage
from lightning_cosmos.errors import listed, log, require
from lightning_cosmos.modules import ActionModule
from lightning_cosmos.robot import FORWARD_DYNAMICS, POLICY
from lightning_cosmos.runs.action_files import read_actions
from lightning_cosmos.runs.contenders import Contender
from lightning_cosmos.runs.held_out_episodes import held_out_episodes
from lightning_cosmos.runs.sample_inputs import stretched_last_frame

_TAKEN = ("steps", "guidance", "dtype", "compile")


class Start(NamedTuple):
    """The user's options on what to start from."""

    actions: str | None
    episode: int | str | None
    data_root: storage.Location | None
    picture: str | None  # an image or a video
    frames: int | None


class Imagining:
    def __init__(
        self, module: ActionModule, run: Callable[[], Contender], start: Start, options: Mapping[str, Any]
    ) -> None:
        remedy = "Use `cosmos rollout`" if module.mode == POLICY else "Use its `infer_actions` from Python"
        require(module.mode == FORWARD_DYNAMICS, f"This model takes no actions: its mode is {module.mode}. {remedy}.")
        unused = [f"--{name}" for name, value in options.items() if value is not None and name not in _TAKEN]
        require(not unused, f"A world model starts from one frame, at its own size. Leave out {listed(unused)}.")
        require(start.frames is None or start.frames > 1, f"--frames is {start.frames}; use 2 or more.")
        self.module, robot = module, module.robot
        self.options = module.sampling_options() | {k: v for k, v in options.items() if v is not None}
        self.record: dict[str, Any] = {**self.options, "frames": start.frames}
        self.task = ""
        self.truth: Callable[[int, int], Tensor] | None = None  # after so many frames, so many more
        actions = read_actions(start.actions, robot) if start.actions else None
        if start.picture:
            require(start.episode is None and not start.data_root, "Start from a file or from an episode, not both.")
            require(actions is not None, "A world model needs actions for that picture. Add --actions FILE")
            self.first = stretched_last_frame(start.picture, *robot.clip_size[1:])
        else:
            actions = self._from_episode(run(), start, actions)
        assert actions is not None
        frames = len(actions) // robot.actions_per_frame
        if start.frames and start.frames > 1 + frames:
            log.warning(f"the actions last for {1 + frames} frames, not {start.frames}.")
        self.frames = min(frames, (start.frames or 1 + frames) - 1)
        self.actions = actions[: self.frames * robot.actions_per_frame]
        self.chunk_count = -(-self.frames // robot.chunk_size)

    def _from_episode(self, run: Contender, start: Start, actions: np.ndarray | None) -> np.ndarray:
        episodes = held_out_episodes(run, self.module, start.data_root)
        clips, index = episodes.clips, episodes.find(start.episode or 0)
        first = clips.clip(index, 0, 0)
        self.first, self.task = first[contracts.VIDEO][:, 0], first[contracts.CAPTION]
        self.record["episode"] = clips.name(index)
        if actions is not None:
            return actions
        log.info(f"The true video of {clips.name(index)} is on the left, and the prediction on the right.")
        self.truth = lambda done, count: clips.clip(index, done * clips.robot.frame_stride, count)[contracts.VIDEO]
        return clips.actions(index, 0, clips.length(index))

    def chunks(self, prompts: list[str], seed: int) -> Iterator[Tensor]:
        """uint8 (1, 3, T, H, W). The first has the given frame too."""
        require(len(prompts) == 1, "A world model has one task for a video. Leave --then out.")
        require(self.module.use_tasks or not prompts[0], "This world model trained without tasks. Leave --prompt out.")
        options = {name: self.options[name] for name in ("steps", "guidance")} | {"task": prompts[0] or self.task}
        made = self.module.imagine_chunks(self.first[None], self.actions[None], seed=seed, **options)
        for done, chunk in zip(itertools.count(0, self.module.robot.chunk_size), made):
            clip = torch.cat([self.first[:, None], chunk[0].cpu()], dim=1)
            clip = torch.cat([self.truth(done, chunk.shape[2]), clip], dim=-1) if self.truth else clip
            yield clip[None, :, bool(done) :]
