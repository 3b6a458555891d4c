"""Small world-model runs of the real command."""

import torch

from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from tests.commands import LAYOUTS, column
from tests.robots.runs import flags

SMALL = {
    "model.net.num_layers": 1,
    "model.net.num_attention_heads": 2,
    "model.net.attention_head_dim": 12,
    "model.optimizer": "torch.optim.AdamW",
    "model.optimizer.lr": 0.02,
    "model.optimizer.eps": 1e-4,
    "model.scheduler.warm_up_steps": 0,
    "model.objective.sampling_steps": 2,
    "model.val_noise_levels": 2,
    "data.demo_files": 6,
    "data.val_fraction": 0.4,
    "data.max_val_samples": 5,
    "data.height": 8,
    "data.width": 8,
    "data.chunk_size": 2,
    "trainer.max_steps": 6,
    "trainer.log_every_n_steps": 2,
    "validation.every_n": 6,
    "validation.on_start": False,
    "checkpoint.every_n": 3,
    "preview": None,
    "evaluation": None,
}
CONTEXT = (("context_parallel",), {"trainer.devices": 2, "data.batch_size": 4})
EVALUATION = {"evaluation": {"samples": 3, "rollout_frames": 5, "features": None}}
SCORES = ("val/loss_other_actions", "eval/psnr", "eval/psnr_frame_5")


def arguments(run, changes=None, layout="single", config="action_quickstart", small=SMALL):
    overlays, settings = (LAYOUTS | {"context": CONTEXT})[layout]
    batch = {"data.batch_size": 4 // settings.get("trainer.devices", 1), "trainer.default_root_dir": str(run)}
    configs = [f"--config={name}" for name in (config, *overlays)]
    return ["fit", *configs, *flags({**small, **batch, **settings, **(changes or {})})]


def fit(run, changes=None, **options):
    assert main([*arguments(run, changes, **options), "--traceback"]) == 0
    return run


def assert_same(actual, expected, last_values, tolerance=0.0):
    ours, theirs, close = load_checkpoint(actual), load_checkpoint(expected), {"rtol": tolerance, "atol": tolerance}
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(dict(ours[key]), dict(theirs[key]), **close)
    torch.testing.assert_close(column(actual, "train/loss"), column(expected, "train/loss"), **close)
    for key in ("val/loss", *last_values):
        torch.testing.assert_close(*(column(run, key)[theirs["global_step"]] for run in (actual, expected)), **close)
