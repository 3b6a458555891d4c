"""From a request's bytes to the reply's, in openpi's protocol and in that of NVIDIA's `/act`."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_cosmos.errors import InputError, explained, require
from lightning_cosmos.modules.policy.layout import is_wrist
from lightning_cosmos.robots import wire
from lightning_cosmos.robots.names import Names
from lightning_cosmos.robots.policy import Policy


class Protocols:
    def __init__(self, policy: Policy, rename: Mapping[str, str] | None, seed: int, planning: dict[str, Any]) -> None:
        self.policy, self.names, self.seed, self.planning = policy, Names(policy.robot, rename), seed, planning
        self._answered = 0

    def warm_up(self) -> None:
        """Loads the encoders and checks the options, before a robot is waiting."""
        robot = self.policy.robot
        pictures = np.zeros((1 + robot.past_frames, robot.height, robot.width, 3), np.uint8)
        states = {name: np.zeros((1 + robot.past_states, width)) for name, width in robot.state.items()}
        self.policy.predict(
            {**dict.fromkeys(robot.cameras, pictures), **states, "task": robot.tasks[0]}, **self.planning
        )

    def metadata(self) -> bytes:
        robot = dataclasses.asdict(self.policy.robot)
        return wire.to_msgpack(
            {key: robot[key] for key in robot if key != "statistics"} | {"execute": self.policy.execute}
        )

    def openpi(self, request: bytes) -> bytes:
        """Its client indexes every array of a reply by step, so the rest are plain numbers."""
        began, prediction = time.monotonic(), self._predict(wire.from_msgpack(request), imagine=False)
        reply = {key: prediction[key] for key in ("actions", "value") if key in prediction}
        return wire.to_msgpack(reply | {"server_timing": {"infer_ms": 1000 * (time.monotonic() - began)}})

    def act(self, request: bytes) -> bytes:
        fields = wire.from_json(request)
        is_encoded = fields.keys() == {"encoded"}
        prediction = self._predict(wire.from_json(fields["encoded"]) if is_encoded else fields, imagine=True)
        futures, counts = {}, Counter[str]()
        for camera, picture in prediction.get("future_pictures", {}).items():
            counts[name := "future_wrist_image" if is_wrist(camera) else "future_image"] += 1
            futures[name + (str(counts[name]) if counts[name] > 1 else "")] = picture
        rest = {"value_prediction": prediction.get("value"), "future_image_predictions": futures}
        reply = wire.to_json({"actions": list(prediction["actions"]), **rest})
        return (json.dumps(reply) if is_encoded else reply).encode()

    def _predict(self, fields: dict[str, Any], imagine: bool) -> dict[str, Any]:
        """Without a `seed` field each request has new noise, or a robot that is stuck would stay so."""
        seed = fields.get("seed", self.seed + self._answered * self.planning.get("candidates", 1))
        require(type(seed) is int, f"seed is {seed!r:.40}; send a whole number, or none.")
        observation = self.names.observation(fields)
        observation |= {
            name: _picture(name, observation[name]) for name in self.policy.robot.cameras if name in observation
        }
        prediction = self.policy.predict(observation, seed=seed, imagine=imagine, **self.planning)
        self._answered += 1
        return prediction


def _picture(name: str, value: Any) -> np.ndarray:
    """JSON's lists have no dtype, and openpi's ALOHA client puts the channels first."""
    with explained(InputError, f"{name} is no array", "Send a uint8 picture (H, W, 3)."):
        array = np.asarray(value)
    if isinstance(value, list) and array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() <= 255:
        array = array.astype(np.uint8)
    return np.moveaxis(array, -3, -1) if array.ndim >= 3 and array.shape[-3] == 3 != array.shape[-1] else array
