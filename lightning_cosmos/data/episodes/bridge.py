"""Bridge as NVIDIA's action-conditioned recipes read it: a JSON file and a video for each episode."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.indexing import Candidate, Reader, chosen
from lightning_cosmos.data.episodes.parts import Found, Part, finite, opened
from lightning_cosmos.data.episodes.poses import relative_actions
from lightning_cosmos.data.episodes.records import Columns, Episode
from lightning_cosmos.data.episodes.videos import Span, Videos
from lightning_cosmos.data.folders.captions import parse_json, tidy
from lightning_cosmos.storage.reading import Source, UnreadableFile, decode_text, read_whole

FORMAT, FPS = "Bridge", 4.0
CAMERA, STATE, ACTION = "image", "state", "action"
GRIPPER_KEY = "continuous_gripper_state"
ANNOTATION = re.compile(r"annotation/(train|val|test)/[^/.][^/]*\.json")

_MAX_BYTES = 64 << 20
_CONVERT = "convert the episode again"


def is_laid_out_in(root: str) -> bool:
    """Clips may have captions in such a folder too."""
    for folder in (storage.join(root, "annotation", split) for split in ("train", "val", "test")):
        if names := sorted(name for name in storage.list_names(folder) if re.fullmatch(r"[^.].*\.json", name)):
            return GRIPPER_KEY in decode_text(read_whole(storage.join(folder, names[0]), _MAX_BYTES), lambda _: None)
    return False


def read_annotation(source: Source) -> Mapping[str, Any]:
    if source.size > _MAX_BYTES:
        raise UnreadableFile(f"{source.size:,} bytes is over the limit of {_MAX_BYTES:,}; split the episode")
    if not isinstance(annotation := parse_json(decode_text(source.read(), lambda _: None)), dict):
        raise UnreadableFile(f"it is no JSON object with state, {GRIPPER_KEY} and videos; {_CONVERT}")
    return annotation


def poses_in(annotation: Mapping[str, Any]) -> np.ndarray:
    """(steps, 7)."""
    arm, gripper = (_numbers(annotation, key) for key in (STATE, GRIPPER_KEY))
    if arm.shape[1] < 6 or gripper.shape != (len(arm), 1):
        shapes = f"state is {arm.shape} and {GRIPPER_KEY} is {gripper.shape}"
        raise UnreadableFile(f"{shapes}; give each step x, y, z, roll, pitch and yaw, and one number for the gripper")
    return np.concatenate([arm[:, :6], gripper], axis=1)


def features_of(annotation: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The last step's action is to stand still."""
    poses = poses_in(annotation)
    return {ACTION: relative_actions(np.concatenate([poses, poses[-1:]]), "euler"), STATE: poses}


def _numbers(annotation: Mapping[str, Any], key: str) -> np.ndarray:
    if key not in annotation:
        raise UnreadableFile(f"it has no {key}; {_CONVERT}")
    try:
        values = np.array(annotation[key])
    except ValueError as error:
        raise UnreadableFile(f"the rows of {key} differ in length; {_CONVERT}") from error
    return finite(key, values)


class BridgeReader(Reader):
    format, fps = FORMAT, FPS

    def __init__(self, root: str, files: dict[str, str], paths: list[str], columns: Columns) -> None:
        super().__init__(root, files, columns)
        self._paths, self._videos = sorted(paths, key=lambda path: (len(path), path)), Videos(root, files)
        chosen("cameras", columns.cameras or [], [CAMERA])
        chosen("actions", columns.actions or [], [ACTION])
        self._state = [STATE] if columns.state is None else chosen("state", columns.state, [STATE])

    def candidates(self) -> Iterator[Candidate]:
        for number, path in enumerate(self._paths):
            name = path.removeprefix("annotation/").removesuffix(".json")
            yield name, partial(self._examine, path, number, name)

    def _examine(self, path: str, number: int, name: str) -> Found:
        with opened(self.root, path) as source:
            annotation = read_annotation(source)
            features, video = features_of(annotation), _video_path(annotation)
        steps, texts, notes = len(features[STATE]), annotation.get("texts"), list[str]()
        task = texts[0] if isinstance(texts, list) and texts else texts
        task = tidy(task).encode(errors="replace").decode() if isinstance(task, str) else ""
        return Found(
            Episode(number, name, steps, task, "", is_validation=not name.startswith("train/")),
            Part("bridge", path, source.stamp, (ACTION, *self._state)),
            {ACTION: features[ACTION]},
            {key: features[key] for key in self._state},
            {CAMERA: self._videos.camera(video, Span(), steps, None, notes)},
            notes,
        )


def _video_path(annotation: Mapping[str, Any]) -> str:
    try:
        return posixpath.normpath(annotation["videos"][0]["video_path"].replace("\\", "/"))
    except (LookupError, TypeError, AttributeError) as error:
        raise UnreadableFile('it names no video; add "videos": [{"video_path": PATH}], from the root') from error
