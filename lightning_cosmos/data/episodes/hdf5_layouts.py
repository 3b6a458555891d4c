"""Indexing the HDF5 layouts of LIBERO, RoboCasa and ALOHA, and their rollouts, under NVIDIA's observation names."""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lightning_cosmos.data.episodes import hdf5
from lightning_cosmos.data.episodes.indexing import Candidate, Reader, chosen
from lightning_cosmos.data.episodes.parts import Camera, Found, Part, opened
from lightning_cosmos.data.episodes.records import IMITATED, Columns, Episode
from lightning_cosmos.data.episodes.videos import Span, Videos
from lightning_cosmos.errors import listed
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile


class _Layout(NamedTuple):
    name: str
    cameras: dict[str, tuple[str, ...]]  # in the model's order, each with the arrays that may hold it
    telling: tuple[str, ...]  # arrays that the later layouts lack; any one will do, as cameras may be missing


def _aloha(camera: str, rollout: str) -> tuple[str, ...]:
    return f"observations/images/{camera}", f"observations/video_paths/{camera}", f"{rollout}_images"


_LAYOUTS = (
    _Layout(
        "ALOHA",
        {
            "left_wrist_image": _aloha("cam_left_wrist", "wrist_left"),
            "right_wrist_image": _aloha("cam_right_wrist", "wrist_right"),
            "primary_image": _aloha("cam_high", "primary"),
        },
        (
            "observations/images",
            "observations/video_paths",
            "observations/qpos",
            "wrist_left_images",
            "wrist_right_images",
        ),
    ),
    _Layout(
        "RoboCasa",
        {
            "wrist_image": ("obs/robot0_eye_in_hand_rgb", "wrist_images"),
            "primary_image": ("obs/robot0_agentview_left_rgb", "primary_images"),
            "secondary_image": ("obs/robot0_agentview_right_rgb", "secondary_images"),
        },
        (
            "obs/robot0_eye_in_hand_rgb",
            "obs/robot0_agentview_left_rgb",
            "obs/robot0_agentview_right_rgb",
            "secondary_images",
        ),
    ),
    _Layout(
        "LIBERO",
        {
            "wrist_image": ("obs/eye_in_hand_rgb", "wrist_images"),
            "primary_image": ("obs/agentview_rgb", "primary_images"),
        },
        ("obs/eye_in_hand_rgb", "obs/agentview_rgb", "wrist_images", "primary_images"),
    ),
)
_ACTIONS, _STATE = ("actions", "action"), ("robot_states", "proprio", "observations/qpos")
_ROBOCASA_KEPT, _STANDING_BASE = 7, [0, 0, 0, 0, -1]  # the other actions move the base
_ROLLOUT_CAMERAS = tuple(keys[-1] for layout in _LAYOUTS for keys in layout.cameras.values())
_OUTCOMES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_THUMBNAIL = (8, 8)


class Hdf5Reader(Reader):
    format = "HDF5"

    def __init__(self, root: str, files: dict[str, str], paths: list[str], columns: Columns) -> None:
        super().__init__(root, files, columns)
        self._paths, self._videos = sorted(paths, key=_natural), Videos(root, files)
        self._cameras = columns.cameras
        if columns.cameras is not None:
            chosen("cameras", columns.cameras, dict.fromkeys(name for layout in _LAYOUTS for name in layout.cameras))
        chosen("actions", columns.actions or [], ["actions"])
        self._has_state = columns.state is None or bool(chosen("state", columns.state, ["proprio"]))
        self._layouts: dict[str, None] = {}
        self._views = np.zeros((2, *_THUMBNAIL))  # sums of the first primary pictures: demonstrations', rollouts'

    def candidates(self) -> Iterator[Candidate]:
        number = 0
        for path in self._paths:
            for group in self._groups(path):
                name = f"{path}/{posixpath.basename(group)}" if group else path
                yield name, partial(self._examine, path, group, Episode(number, name, 0, "", ""))
                number += 1
        self.format = f"HDF5 ({', '.join(self._layouts)})" if self._layouts else self.format
        shown, tried = self._views - self._views.mean((1, 2), keepdims=True)
        scale = np.linalg.norm(shown) * np.linalg.norm(tried)
        turned = max((shown * np.flip(tried, axes)).sum() for axes in (0, 1, (0, 1)))
        if scale and turned / scale > max(0.8, (shown * tried).sum() / scale + 0.3):
            self.warnings.append("the rollouts look flipped against the demonstrations; compare them with --sheet")

    def _groups(self, path: str) -> list[str]:
        """The file's episodes; "" is the file itself, which also stands for a file that cannot be read."""
        try:
            with opened(self.root, path) as source, hdf5.open_file(source) as file:
                demos = [name for name in file["data"] if re.fullmatch(r"demo_\d+", name)] if "data" in file else []
        except UnavailableFile:
            raise
        except UnreadableFile:
            return [""]
        return [f"data/{name}" for name in sorted(demos, key=_natural)] or [""]

    def _examine(self, path: str, key: str, episode: Episode) -> Found:
        notes: list[str] = []
        with opened(self.root, path) as source, hdf5.open_file(source) as file:
            group = file[key or "/"]
            layout = next((it for it in _LAYOUTS if _find(group, it.telling)), None)
            if layout is None:
                raise UnreadableFile(
                    f"it holds {listed(group) or 'nothing'}, which is not the layout of LIBERO, RoboCasa or ALOHA; "
                    "convert it to one of those or to LeRobot's format"
                )
            keys = [_needed(group, names) for names in (_ACTIONS, _STATE)[: 1 + self._has_state]]
            actions, *state = (hdf5.numbers(file, name) for name in keys)
            if layout.name == "RoboCasa" and actions.shape[1] == _ROBOCASA_KEPT + len(_STANDING_BASE):
                if not np.allclose(actions[:, _ROBOCASA_KEPT:], _STANDING_BASE, atol=1e-4):
                    notes.append(
                        f"the base moves: actions 7 to 11 are not {_STANDING_BASE}, but are dropped, so the policy "
                        "cannot learn them; remove these episodes, or convert the dataset to LeRobot's format"
                    )
                actions = actions[:, :_ROBOCASA_KEPT]
            _require_steps(keys[-1], len((state or [actions])[0]), len(actions))
            episode = _described(episode._replace(frames=len(actions)), f"{self.root}/{path}", group, layout, notes)
            part = Part("hdf5", path, source.stamp, tuple(keys))
            cameras = {}
            for name in self._cameras_of(group, layout, notes):
                stored = part._replace(keys=(_needed(group, layout.cameras[name]),))
                cameras[name] = self._camera(file, stored, episode, name == "primary_image", notes)
            if key and hdf5.text(file["data"].attrs.get("macros_image_convention")) == "opengl":
                notes.append(
                    "the pictures are probably upside down, as the simulator renders them, whereas NVIDIA's policies "
                    "expect them upright. They are used as stored; look at them with `cosmos check --sheet`"
                )
        self._layouts[layout.name] = None
        episode = episode._replace(is_validation=layout.name == "ALOHA" and "val" in path.split("/")[-2:-1])
        return Found(episode, part, {"actions": actions}, dict(zip(["proprio"], state, strict=False)), cameras, notes)

    def _cameras_of(self, group: Any, layout: _Layout, notes: list[str]) -> Sequence[str]:
        present = [name for name, keys in layout.cameras.items() if _find(group, keys)]
        if not present:
            arrays = listed([keys[0] for keys in layout.cameras.values()])
            raise UnreadableFile(f"it has none of {layout.name}'s cameras; store its pictures as {arrays}")
        for name in layout.cameras if self._cameras is None else self._cameras:
            if name in present:
                continue
            where = f" ({layout.cameras[name][0]})" if name in layout.cameras else ""
            if self._cameras is not None:
                raise UnreadableFile(f"it has no camera {name}{where}; choose --data.cameras from {listed(present)}")
            notes.append(f"the camera {name}{where} is missing, so it is left out")
        return present if self._cameras is None else self._cameras

    def _camera(self, file: Any, part: Part, episode: Episode, is_primary: bool, notes: list[str]) -> Camera:
        key, steps = part.keys[0], episode.frames
        stored = hdf5.array(file, key)
        if "/video_paths/" in key:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(part.path), hdf5.text(stored[()])))
            return self._videos.camera(path, Span(), steps, None, notes)
        _require_steps(key, len(stored), steps)
        if file.attrs.get("compress"):
            notes.append("ALOHA's recorder compressed the pictures, so red and blue may be swapped; look with --sheet")
        # Reading every picture would take as long as an epoch.
        pictures = list(hdf5.pictures(file, key, [0, steps // 2, steps - 1]))
        if is_primary:
            self._views[int(episode.is_rollout)] += Image.fromarray(pictures[0]).convert("L").resize(_THUMBNAIL)
        digest = hashlib.sha256(b"".join(picture.tobytes() for picture in pictures)).hexdigest()
        return Camera(part, (pictures[0].shape[0], pictures[0].shape[1]), digest)


def _described(episode: Episode, location: str, group: Any, layout: _Layout, notes: list[str]) -> Episode:
    """With its task and outcome."""
    *folders, stem = posixpath.splitext(location)[0].split("/")
    is_whole_file, task = group.name == "/", ""
    if "task_description" in group.attrs:
        task = hdf5.text(group.attrs["task_description"])
    elif layout.name == "LIBERO" and not is_whole_file:
        task = re.sub(r"^.*SCENE[^_]*_?", "", stem.removesuffix("_demo")).replace("_", " ")
    elif layout.name == "ALOHA":
        task = folders[-2 if folders[-1] in ("train", "val") else -1].replace("_", " ")
        notes.append("the task is the folder's name; to give another, set each file's attribute task_description")
    if "success" not in group.attrs:
        if is_whole_file and _find(group, _ROLLOUT_CAMERAS):
            raise UnreadableFile("it is a rollout without an outcome; set its attribute success")
        return episode._replace(task=task)
    if (success := _OUTCOMES.get(outcome := hdf5.text(group.attrs["success"]).lower())) is None:
        raise UnreadableFile(f"its attribute success is {outcome!r}; set it to true or false")
    if not success and not is_whole_file:
        notes.append(IMITATED)
    return episode._replace(task=task, success=success, is_rollout=is_whole_file)


def _find(group: Any, names: tuple[str, ...]) -> str | None:
    keys = (name + ending for name in names for ending in ("", "_jpeg"))
    return next((posixpath.join(group.name, key) for key in keys if key in group), None)


def _needed(group: Any, names: tuple[str, ...]) -> str:
    if (key := _find(group, names)) is None:
        raise UnreadableFile(f"it has no array {' or '.join(names)}; convert the episode again")
    return key


def _require_steps(key: str, count: int, steps: int) -> None:
    if count != steps:
        raise UnreadableFile(f"{key} has {count} steps, but the actions have {steps}; convert the episode again")


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
