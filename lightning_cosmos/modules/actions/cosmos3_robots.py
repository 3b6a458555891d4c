"""How Cosmos 3 knows its robots: their numbers, the sizes of their frames, and their captions."""

import json
from typing import Literal

from lightning_cosmos.errors import require

Viewpoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view"]

DOMAINS = {"av": 1, "camera_pose": 2, "hand_pose": 3, "pusht": 4, "libero": 5, "umi": 6, "bridge": 7, "droid": 8}
DOMAINS |= {"galbot": 9, "franka_dual": 12, "ur": 13, "agibot": 15, "yam": 16, "robotwin": 17, "fractal": 20}

# The sentences that the model trained on, to the letter.
_FRAMINGS = {
    "ego_view": "is captured from a first-person perspective looking at the scene",
    "third_person_view": "is captured from a third-person perspective looking towards the agent from the front",
    "wrist_view": "is captured from a wrist-mounted camera",
    "concat_view": "contains concatenated views from multiple camera perspectives",
}
_CANVASES = {  # upright, and each also on its side
    256: ((256, 256), (320, 256), (320, 192)),
    480: ((640, 640), (736, 544), (832, 480)),
    720: ((960, 960), (1104, 832), (1280, 720)),
}
_ASPECTS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def canvas_for(height: int, width: int, tier: int | None) -> tuple[int, int]:
    """The tier's size of the nearest shape, which frames are padded to."""
    if tier is None:
        return height, width
    sizes = [size for upright in _CANVASES[tier] for size in (upright[::-1], upright)]
    canvas = min(sizes, key=lambda size: abs(size[0] / size[1] - height / width))
    require(
        height <= canvas[0] and width <= canvas[1],
        f"The tiled frame is {height} x {width}, and tier {tier} holds {canvas[0]} x {canvas[1]}. Lower --data.height "
        "and --data.width, or raise --model.tier, or set it to null.",
    )
    return canvas


def action_caption(task: str, viewpoint: str, frames: int, fps: float, height: int, width: int) -> str:
    seconds, task = frames / fps, task.strip()
    aspect = min(_ASPECTS, key=lambda sides: abs(sides[0] / sides[1] - width / height))
    action = {
        "time": "0:00-{}:{:02d}".format(*divmod(round(seconds), 60)),
        "description": task + "." * (task[-1:] not in ".!?"),
    }
    caption = {"cinematography": {"framing": f"This video {_FRAMINGS[viewpoint]}."}, "actions": [action]}
    clip = {"duration": f"{int(seconds)}s", "fps": float(fps), "resolution": {"H": height, "W": width}}
    return json.dumps({**caption, **clip, "aspect_ratio": "{},{}".format(*aspect)})
