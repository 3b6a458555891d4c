"""What a policy's export holds beside its weights, and the module that it makes."""

import json
import os
from typing import Any

from lightning_cosmos import contracts, storage
from lightning_cosmos.data.episodes.task_embeddings import write_task_embeddings
from lightning_cosmos.errors import listed, require
from lightning_cosmos.modules import ActionModule, PolicyModule
from lightning_cosmos.modules.base import CLASS_KEY, UNDESCRIBED_KEY
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import (
    EMBEDDINGS_FILE,
    OWN_FOLDER,
    SETTINGS_FILE,
    STATISTICS_FILE,
    PolicyFiles,
    encoders_in,
)
from lightning_cosmos.networks.sources import locate, portable
from lightning_cosmos.networks.weight_files import EXPORT_VERSION, EXTRA_FILE, read_weights
from lightning_cosmos.parallel import sharding
from lightning_cosmos.runs.loading import TRAINING_ONLY, move_encoders, rebuilt, stored_class

POLICY_FILES = (STATISTICS_FILE, EMBEDDINGS_FILE, SETTINGS_FILE)
_OF_THE_SPLIT = ("held_out", "contents")
_OF_THE_START = ("_", "pretrained", "init_from", "lora")  # the exported weights have all that in them


def write_policy_files(
    checkpoint: dict[str, Any], start: str, base: storage.Location | None, copied: str | None
) -> None:
    """`start` is what their paths begin with. `copied` is the pipeline whose encoders the export holds, if any."""
    policy, stored = checkpoint[POLICY_KEY], checkpoint["hyper_parameters"]
    robot = dict(policy["robot"])
    move_encoders(stored, checkpoint, base)
    for encoder in encoders_in(stored):
        encoder["source"] = OWN_FOLDER if portable(encoder["source"]) == portable(copied) else encoder["source"]
    storage.write_bytes(start + STATISTICS_FILE, json.dumps(robot.pop("statistics"), indent=1).encode())
    write_task_embeddings(policy["embeddings"], policy["text_length"], start + EMBEDDINGS_FILE)
    settings = {
        "format_version": EXPORT_VERSION,
        "class_path": checkpoint[CLASS_KEY],
        "mode": policy.get("mode"),
        "robot": robot,
        "arguments": {k: v for k, v in stored.items() if k not in TRAINING_ONLY and not k.startswith(_OF_THE_START)},
        "undescribed": checkpoint.get(UNDESCRIBED_KEY, []),
        "data": {key: value for key, value in contracts.trained_on(checkpoint).items() if key in _OF_THE_SPLIT},
    }
    storage.write_bytes(start + SETTINGS_FILE, json.dumps(settings, indent=1).encode())


def module_from_files(source: str, files: PolicyFiles, base: storage.Location | None, given: dict[str, Any]) -> Any:
    kind, arguments = (
        stored_class(files.module_class, ActionModule if files.mode else PolicyModule),
        dict(files.arguments),
    )
    for encoder in encoders_in(arguments) if base else ():
        encoder["source"] = os.fspath(base or "")
    if files.is_nvidias:  # its sizes are known only from its weights
        return rebuilt(kind, {**arguments, "pretrained": source}, (), given, is_stand_in=False).eval()
    module = rebuilt(kind, arguments, files.undescribed, given, is_stand_in=not files.module_class)
    module.adopt(files)
    module.net.load_released(files.weights)
    if others := {name: tensor for name, tensor in module.state_dict().items() if not name.startswith("net.")}:
        stored = read_weights(locate(file := f"{files.weights}.{EXTRA_FILE}"))[0]
        require(stored.keys() == others.keys(), f"{file} does not hold {listed(others)}. Export the run again.")
        sharding.fill(others, stored)
    return module.eval()
