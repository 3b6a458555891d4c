"""Small policy runs of the real command."""

import json
from pathlib import Path

import numpy as np

from lightning_cosmos.cli.main import main
from lightning_cosmos.data.episodes.world import ReachWorld
from tests.commands import LAYOUTS

SMALL = {
    "model.net.num_attention_heads": 2,
    "model.net.attention_head_dim": 12,
    "model.net.stem_channels": [4, 8],
    "model.net.stem_blocks": 1,
    "model.net.grid": 2,
    "model.scheduler.warm_up_steps": 2,
    "model.optimizer.eps": 1e-4,
    "model.augmentation": {"crop_area": 0.9, "rotation": 5, "hue": 0.05, "state_noise": 0.1},
    "data.demo_files": 10,
    "data.val_fraction": 0.2,
    "data.max_val_samples": 6,
    "data.height": 16,
    "data.width": 16,
    "data.chunk_size": 4,
    "trainer.max_steps": 6,
    "trainer.log_every_n_steps": 2,
    "validation.every_n": 3,
    "checkpoint.every_n": 2,
}


def flags(values):
    return [f"--{key}={v if isinstance(v, str | Path) else json.dumps(v)}" for key, v in values.items()]


def arguments(run, changes=None, layout="single", command="fit"):
    overlays, settings = LAYOUTS[layout]
    batch = {"data.batch_size": 4 // settings.get("trainer.devices", 1), "trainer.default_root_dir": str(run)}
    configs = [f"--config={name}" for name in ("policy_quickstart", *overlays)]
    return [command, *configs, *flags({**SMALL, **batch, **settings, **(changes or {})})]


def fit(run, changes=None):
    assert main([*arguments(run, changes), "--traceback"]) == 0
    return run


def observation(seed=0):
    return ReachWorld(np.random.default_rng(seed)).observation()
