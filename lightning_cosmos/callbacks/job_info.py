import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import storage
from lightning_cosmos.callbacks.every_n import ScopedCallback
from lightning_cosmos.storage import uploads

_PACKAGES = ("lightning_cosmos", "torch", "lightning", "triton", "diffusers", "transformers", "torchao", "av", "wandb")
_SLURM = ("JOB_ID", "JOB_NAME", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "JOB_PARTITION", "JOB_NODELIST", "CLUSTER_NAME")
_VARIABLES = [f"SLURM_{name}" for name in (*_SLURM, "RESTART_COUNT")]
_VARIABLES += ["LSB_JOBID", "PBS_JOBID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "CUDA_VISIBLE_DEVICES"]


class JobInfo(ScopedCallback):
    """Write `job_env.yaml`, and give it to the loggers as `JOB_INFO/<key>`: versions, commit, devices and job ids.

    Only environment variables on a fixed list are read.

    Args:
        save_dir: A path or URL. By default the trainer's `default_root_dir`.
    """

    def __init__(self, *, save_dir: str | None = None) -> None:
        super().__init__()
        self.save_dir = save_dir

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        info = storage.redact(_describe_job(trainer))
        path = storage.join(self.save_dir or trainer.default_root_dir, "job_env.yaml")
        uploads.put(path, yaml.safe_dump(info, sort_keys=False, allow_unicode=True).encode())
        self.resources.callback(uploads.flush)
        for logger in trainer.loggers:
            logger.log_hyperparams({f"JOB_INFO/{key}": value for key, value in info.items()})


def _describe_job(trainer: Trainer) -> dict[str, Any]:
    info: dict[str, Any] = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            info[package] = metadata.version(package)
    with suppress(OSError, subprocess.SubprocessError):
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=10, check=True)
        info["git_commit"] = git.stdout.strip()
    device = trainer.strategy.root_device
    info.update(
        platform=platform.platform(),
        hostname=platform.node(),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        cuda=torch.version.cuda,
        num_nodes=trainer.num_nodes,
        world_size=trainer.world_size,
        strategy=type(trainer.strategy).__name__,
        precision=trainer.precision,
    )
    return {**info, **{name: os.environ[name] for name in _VARIABLES if name in os.environ}}
