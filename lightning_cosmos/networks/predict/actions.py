"""The layers by which Predict2 and 2.5 take a robot's actions: two MLPs that add to the embedding of the timestep."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.errors import log, require

ActionForm = Literal["frame", "chunk"]

LAYERS = ("action_embedder_B_D", "action_embedder_B_3D")  # NVIDIA's names; diffusers has no such layers
SETTINGS = ("action_inputs", "action_form")
RELEASED_FORMS = {28: "frame", 84: "chunk"}  # by the inputs: 4 or 12 of Bridge's actions


class ActionEmbedder(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, actions_BKA: Tensor, form: str, given_BT: Tensor) -> Tensor:
        """(B, T, outputs), or (B, 1, outputs) for all frames."""
        (B, T), inputs = given_BT.shape, self.fc1.in_features
        groups = T - 1 if form == "frame" else 1
        require(
            actions_BKA.shape[:1] == (B,) and actions_BKA[0].numel() == groups * inputs,
            f"The actions are {tuple(actions_BKA.shape)}. For {B} clip(s) of {T} latent frames, the network takes "
            f"{groups * inputs} numbers a clip.",
        )
        rows = actions_BKA.reshape(B, groups, inputs).to(self.fc1.weight.dtype)
        embedded = self.fc2(F.gelu(self.fc1(rows), approximate="tanh"))
        if form == "chunk":
            return embedded
        return F.pad(embedded, (0, 0, 1, 0)).masked_fill(given_BT[..., None].bool(), 0)


def embedders(inputs: int, width: int) -> dict[str, ActionEmbedder]:
    with torch.device("meta"):
        return {name: ActionEmbedder(inputs, 4 * width, n * width) for name, n in zip(LAYERS, (1, 3), strict=True)}


def is_action_weight(name: str) -> bool:
    return name.partition(".")[0] in LAYERS


def settings_from_shapes(weights: Mapping[str, Any], is_predict2_5: bool) -> dict[str, Any]:
    """For another robot than Bridge's, the form is taken to be that of the family's released model."""
    first = weights.get(f"{LAYERS[0]}.fc1.weight")
    if first is None or getattr(first, "ndim", None) != 2:
        return {}
    usual = "frame" if is_predict2_5 else "chunk"
    return {"action_inputs": first.shape[1], "action_form": RELEASED_FORMS.get(first.shape[1], usual)}


def without_misfits(
    weights: dict[str, Tensor], theirs: Mapping[str, Any], own: Mapping[str, Any], source: str
) -> dict[str, Tensor]:
    """Another robot's action layers are of no use, and the rest of its model still is."""
    found, wanted = ([each.get(name) for name in SETTINGS] for each in (theirs, own))
    if found == wanted or None in (found[0], wanted[0]):
        return weights
    log.warning(
        f"the action layers of {source} take {found[0]} numbers for each {found[1]}, and this model's {wanted[0]} for "
        f"each {wanted[1]}, so they start afresh."
    )
    return {name: weight for name, weight in weights.items() if not is_action_weight(name)}
