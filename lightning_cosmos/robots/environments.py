"""Gymnasium episodes, several to a process. A chunk of actions is one message, not one for each step."""

import importlib
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lightning_cosmos.data.workers import shield_worker
from lightning_cosmos.errors import InputError, RunError, brief, explained, log, optional_import, require
from lightning_cosmos.robots.names import flattened

BUILT_IN = "lightning_cosmos/Reach-v0"
DEFAULT_MAX_STEPS = 1000  # in an environment that has no limit of its own
_SECONDS_TO_CLOSE = 3
_FOR_PICTURES = {"gym_pusht": {"obs_type": "pixels_agent_pos"}, "gym_aloha": {"obs_type": "pixels_agent_pos"}}


def make_environment(name: str, arguments: Mapping[str, Any]) -> Any:
    gymnasium = optional_import("gymnasium", "robots")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # it would spoil --json
    namespace = name.rpartition(":")[2].rpartition("/")[0]
    remedy = "Check --env and --env_args. MODULE:ID imports the module that registers it first."
    with explained(InputError, f"Cannot make the environment {name}", remedy):
        if name == BUILT_IN:
            importlib.import_module("lightning_cosmos.robots.reach")
        elif (
            namespace.startswith("gym_") and ":" not in name
        ):  # the simulators of LeRobot are named after their package
            importlib.import_module(namespace)
        return gymnasium.make(name, **{"disable_env_checker": True, **_FOR_PICTURES.get(namespace, {}), **arguments})


class Progress(NamedTuple):
    history: list[dict[str, Any]]  # the last observations, flat, the oldest first
    shown: list[dict[str, Any]]  # all since the last report, if the episode is filmed
    steps: int
    best_reward: float
    total_reward: float
    success: bool | None  # None if the environment does not tell
    is_over: bool


class _Episode:
    def __init__(self, env: Any, seed: int, history: int, max_steps: int | None, is_filmed: bool) -> None:
        self.env, self.is_filmed = env, is_filmed
        own_limit = getattr(env.spec, "max_episode_steps", None)
        self.max_steps = max_steps or own_limit or DEFAULT_MAX_STEPS
        self.history = deque([self._fields(env.reset(seed=seed)[0])] * history, history)
        self.rewards: list[float] = []
        self.success: bool | None = None

    def _fields(self, observation: Any) -> dict[str, Any]:
        if isinstance(observation, tuple):
            observation = dict(enumerate(observation))
        elif not isinstance(observation, Mapping):
            observation = {"pixels" if np.ndim(observation) >= 3 else "state": observation}
        fields = {name: _copied(value) for name, value in flattened(observation).items()}
        if self.env.render_mode == "rgb_array" and all(np.ndim(value) < 3 for value in fields.values()):
            fields["pixels"] = np.array(self.env.render())
        return fields

    def advance(self, actions: np.ndarray) -> Progress:
        space, shown, is_over = self.env.action_space, [], False
        has_width = hasattr(space, "low") and space.shape == actions.shape[1:]
        problem = f"The policy's actions are {actions.shape[1:]}, and the environment takes {space}"
        require(has_width or not len(actions), f"{problem}. Choose another --env, or wrap it to convert them.")
        allowed = [action.clip(space.low, space.high).astype(space.dtype) for action in actions]
        takes_chunks = hasattr(type(self.env), "step_chunk")  # a wrapper does not, and is not bypassed
        outcomes = self.env.step_chunk(allowed) if takes_chunks else map(self.env.step, allowed)
        for observation, reward, ended, cut, info in outcomes:
            self.history.append(self._fields(observation))
            self.rewards.append(_number(reward, "reward", "one finite number", math.isfinite))
            shown += [self.history[-1]] * self.is_filmed
            if (success := info.get("is_success", info.get("success"))) is not None:
                is_success = _number(success, "success", "true or false", lambda number: number in (0, 1))
                self.success = bool(self.success or is_success)
            if is_over := bool(ended or cut or len(self.rewards) >= self.max_steps):
                break
        best, total = max(self.rewards, default=0.0), sum(self.rewards)
        return Progress(list(self.history), shown, len(self.rewards), best, total, self.success, is_over)


def _copied(value: Any) -> Any:
    """A simulator may draw into the same array again, and may keep it on a GPU."""
    value = value.cpu().numpy() if hasattr(value, "cpu") else value
    return value.copy() if isinstance(value, np.ndarray) else value


def _number(value: Any, name: str, expected: str, holds: Callable[[float], bool]) -> float:
    array = np.asarray(_copied(value))
    is_right = array.size == 1 and array.dtype.kind in "biuf" and holds(array.item())
    require(is_right, f"The environment's {name} is {value!r:.80}. Wrap the environment so that it is {expected}.")
    return float(array.item())


class _Runner:
    """One process's episodes, by seed. An environment is used again once its episode is over."""

    def __init__(self, make: Callable[[], Any], history: int, max_steps: int | None, filmed: range) -> None:
        self.make, self.history, self.max_steps, self.filmed = make, history, max_steps, filmed
        self.running: dict[int, _Episode] = {}
        self.idle: list[Any] = []

    def advance(self, chunks: Mapping[int, np.ndarray]) -> dict[int, Progress]:
        reports = {}
        for seed, actions in chunks.items():
            if seed not in self.running:
                env = self.idle.pop() if self.idle else self.make()
                self.running[seed] = _Episode(env, seed, self.history, self.max_steps, seed in self.filmed)
            reports[seed] = self.running[seed].advance(actions)
            if reports[seed].is_over:
                self.idle.append(self.running.pop(seed).env)
        return reports

    def close(self) -> None:
        for env in [*self.idle, *(episode.env for episode in self.running.values())]:
            try:
                env.close()
            except Exception as error:  # the scores must not go with it
                log.warning(f"the environment did not close ({brief(error)}).")


_runner: Any = None  # in a worker


def _start_worker(runner: _Runner) -> None:
    global _runner
    _runner = runner
    shield_worker()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _in_worker(method: str, *arguments: Any) -> Any:
    return getattr(_runner, method)(*arguments)


class Environments:
    def __init__(
        self, make: Callable[[], Any], history: int, max_steps: int | None, filmed: range, workers: int
    ) -> None:
        self._runner = _Runner(make, history, max_steps, filmed)
        # Forked where that is safe, like a data loader's workers, so that `make` may be a lambda in a notebook.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        self._workers = [ProcessPoolExecutor(1, context, _start_worker, (self._runner,)) for _ in range(workers)]
        self._pids = [call.result() for call in [worker.submit(os.getpid) for worker in self._workers]]

    def advance(self, chunks: Mapping[int, np.ndarray]) -> dict[int, Progress]:
        """Carry out each episode's actions. A new seed starts an episode, and has none."""
        count = len(self._workers)
        with explained(RunError, "The environment failed", "With --workers 0 --traceback you can see where."):
            if not count:
                return self._runner.advance(chunks)
            shares = [{seed: chunk for seed, chunk in chunks.items() if seed % count == n} for n in range(count)]
            calls = [w.submit(_in_worker, "advance", share) for w, share in zip(self._workers, shares, strict=True)]
            reports = {seed: report for call in calls for seed, report in call.result().items()}
        return {seed: reports[seed] for seed in chunks}

    def close(self) -> None:
        self._runner.close()
        calls = {}
        for pid, worker in zip(self._pids, self._workers, strict=True):
            with suppress(BrokenExecutor):
                calls[worker.submit(_in_worker, "close")] = pid
        for call in wait(calls, _SECONDS_TO_CLOSE).not_done:  # stuck in a step
            os.kill(calls[call], getattr(signal, "SIGKILL", signal.SIGTERM))
        for worker in self._workers:
            worker.shutdown()
