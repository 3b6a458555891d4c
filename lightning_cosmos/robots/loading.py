import os
from typing import Any

import torch

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import FOLDER
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import require
from lightning_cosmos.modules.inference import Precision
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.robots.policy import Policy
from lightning_cosmos.runs.loading import module_from, usable_device
from lightning_cosmos.runs.policy_exports import module_from_files


def load_policy(
    run_or_export: storage.Location,
    *,
    device: str | None = None,
    ema: bool = True,
    pretrained: storage.Location | None = None,
    steps: int | None = None,
    execute: int | None = None,
    dtype: Precision | None = None,
    compile: bool = False,
    **arguments: Any,
) -> Policy:
    """A trained policy, ready to `predict`.

    Args:
        run_or_export: A run folder, a checkpoint, an export, or one of NVIDIA's policies as a folder or hub id.
        device: By default the GPU, if there is one.
        ema: Use a checkpoint's EMA weights, if it has them.
        pretrained: Where the base model and its encoders are now, if they have moved.
        steps: As in `Policy`, like `execute`, `dtype` and `compile`.
        arguments: Replace the module's stored arguments.

    Example::

        observation = {"observation.images.top": picture, "observation.state": state, "task": "pick up the red disc"}
        actions = load_policy("runs/policy_quickstart").predict(observation)["actions"]
    """
    source, place = os.fspath(run_or_export), usable_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if FOLDER not in storage.list_names(source) and (files := open_policy(source)):
        module = module_from_files(source, files, pretrained, arguments)
    else:
        checkpoint = open_weights(source)
        require(POLICY_KEY in checkpoint, f"{source} is no robot policy. For a video model, use `cosmos sample`.")
        module = module_from(checkpoint, ema, pretrained, **arguments)
    return Policy(module.to(place), steps=steps, execute=execute, dtype=dtype, compile=compile)
