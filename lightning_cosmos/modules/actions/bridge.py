"""What the files of NVIDIA's action-conditioned Predict2 and 2.5 do not record."""

from contextlib import suppress

from torch import nn

from lightning_cosmos.data.episodes import bridge
from lightning_cosmos.data.episodes.poses import POSE_WIDTH
from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.robot import Robot

_CHUNK = 12
_SIZES = {(_CHUNK * POSE_WIDTH, "chunk"): (480, 640), (4 * POSE_WIDTH, "frame"): (256, 320)}


def has_action_layers(net: nn.Module) -> bool:
    return bool(getattr(net, "config", {}).get("action_inputs"))


def bridge_robot(net: nn.Module) -> Robot | None:
    """If the network has the action layers of a released model."""
    sizes = getattr(net, "config", {})
    if (size := _SIZES.get((sizes.get("action_inputs", 0), sizes.get("action_form", "")))) is None:
        return None
    return Robot(
        cameras=[bridge.CAMERA],
        state={bridge.STATE: POSE_WIDTH},
        action_width=POSE_WIDTH,
        chunk_size=_CHUNK,
        height=size[0],
        width=size[1],
        relative_poses="euler",
        fps=bridge.FPS,
    )


def released_robot(source: str) -> Robot | None:
    with suppress(InputError):  # whoever opens the model will say why
        return bridge_robot(CosmosDiT.from_pretrained(source, meta_init=True))
    return None


def release_with_actions(net: nn.Module) -> str | None:
    """The stage that it is sampled as, where the shapes would leave a choice."""
    is_predict2_5 = has_action_layers(net) and getattr(net, "config", {}).get("crossattn_proj_in_channels")
    return "Predict2.5-2B/pre-trained" if is_predict2_5 else None
