"""Values that 0.1's shipped configs had, and today's do not. A run that started with them resumes with them."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.errors import log
from lightning_cosmos.runs.arguments import as_option
from lightning_cosmos.runs.configs import read_config, shipped_configs
from lightning_cosmos.runs.folder import flatten, stored_config

_FRAME_RATE = {"data.fps": None}
# 0.1 had no such options, and behaved so.
_SAMPLING = {"model.objective.sample_as": None}
_VALIDATION = {"model.val_noise_levels": None, "data.val_seed": None}
_PREDICTION = {"model.objective.prediction": "velocity"}
_NOISE = {"p_mean": math.log(4), "p_std": 1.2, "sigma_min": 0.01, "sigma_max": 200.0}
_FINE_TUNING = _FRAME_RATE | _SAMPLING | _VALIDATION
_PREDICT2 = {f"model.objective.{name}": value for name, value in _NOISE.items()} | _FINE_TUNING
_QUICKSTART = {
    "model.objective.shift": 2.0,
    "model.conditioning.frame_probabilities": [0.4, 0.3, 0.3],
    "model.scheduler.cycle_lengths": 10**13,
    "model.scheduler.f_min": 1.0,
    "model.optimizer.class_path": "torch.optim.AdamW",
    "model.optimizer.lr": 0.003,
    "trainer.max_steps": 1500,
}
_EARLIER: dict[str, dict[str, Any]] = {
    "predict2_2b_lora": _PREDICT2,
    "predict2_2b_full": _PREDICT2,
    "predict2_14b_fsdp": _PREDICT2,
    "predict2_5_2b_lora": _FINE_TUNING | {"model.text_encoder": None},
    "quickstart": _QUICKSTART | _PREDICTION,
}


def with_values_kept(args: Sequence[str], run: str) -> list[str] | None:
    """`args` hold each config's text. The run's own values go right after it, so later options still override them."""
    texts = {name: f"--config={read_config(str(shipped_configs()[name]))[0]}" for name in _EARLIER}
    places = {index: name for index, arg in enumerate(args) for name, text in texts.items() if arg.startswith(text)}
    stored = flatten(stored_config(run) or {}) if places and run else {}
    if not stored:
        return None
    stored = _SAMPLING | _VALIDATION | (_PREDICTION if "model.objective.shift" in stored else {}) | stored
    last = max(places)
    typed = {arg.partition("=")[0].removeprefix("--").replace("init_args.", "") for arg in args[last + 1 :]}
    kept = {k: v for k, v in _EARLIER[places[last]].items() if stored.get(k, ...) == v and k not in typed}
    if not kept or not find.list_checkpoints(stored.get("checkpoint.dirpath") or storage.join(run, find.FOLDER)):
        return None
    log.info(f"This run started with other values of {', '.join(kept)} than {places[last]} has, and keeps them.")
    return [*args[: last + 1], *(as_option(key, value) for key, value in kept.items()), *args[last + 1 :]]
