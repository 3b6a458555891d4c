"""What a policy's export holds beside its weights, and the module that it makes."""

import json
import os
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.task_embeddings import write_task_embeddings
from lightning_cosmos.modules import PolicyModule
from lightning_cosmos.modules.base import CLASS_KEY, UNDESCRIBED_KEY
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import EMBEDDINGS_FILE, SETTINGS_FILE, STATISTICS_FILE, PolicyFiles
from lightning_cosmos.networks.weight_files import EXPORT_VERSION
from lightning_cosmos.runs.loading import TRAINING_ONLY, rebuilt
from lightning_cosmos.storage.recipes import class_path

POLICY_FILES = (STATISTICS_FILE, EMBEDDINGS_FILE, SETTINGS_FILE)
_OF_THE_START = ("_", "pretrained", "init_from", "lora")  # the exported weights have all that in them


def write_policy_files(checkpoint: dict[str, Any], start: str) -> None:
    """`start` is what their paths begin with."""
    policy, stored = checkpoint[POLICY_KEY], checkpoint["hyper_parameters"]
    robot = dict(policy["robot"])
    storage.write_bytes(start + STATISTICS_FILE, json.dumps(robot.pop("statistics"), indent=1).encode())
    write_task_embeddings(policy["embeddings"], policy["text_length"], start + EMBEDDINGS_FILE)
    settings = {
        "format_version": EXPORT_VERSION,
        "class_path": checkpoint[CLASS_KEY],
        "robot": robot,
        "arguments": {k: v for k, v in stored.items() if k not in TRAINING_ONLY and not k.startswith(_OF_THE_START)},
        "undescribed": checkpoint.get(UNDESCRIBED_KEY, []),
    }
    storage.write_bytes(start + SETTINGS_FILE, json.dumps(settings, indent=1).encode())


def module_from_files(source: str, files: PolicyFiles, base: storage.Location | None, given: dict[str, Any]) -> Any:
    arguments = {**files.arguments, "pretrained": source}
    for name in ("tokenizer", "text_encoder") if base else ():
        if (settings := (arguments.get(name) or {}).get("init_args", {})).get("source"):
            settings["source"] = os.fspath(base or "")
    module = rebuilt(files.module_class or class_path(PolicyModule), arguments, files.undescribed, given)
    return module.eval()
