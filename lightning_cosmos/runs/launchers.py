"""A process's place in a job that torchrun or srun has started."""

import os

import torch
from lightning.fabric.plugins import environments

from lightning_cosmos.errors import require


def own_share(shard: int | None, num_shards: int | None) -> tuple[int, int | None]:
    """These, or else the launcher's rank and count. The count is None without a launcher."""
    shard = _from_environment("RANK", "SLURM_PROCID") or 0 if shard is None else shard
    num_shards = _from_environment("WORLD_SIZE", "SLURM_STEP_NUM_TASKS") if num_shards is None else num_shards
    require(
        0 <= shard < (1 if num_shards is None else num_shards),
        "--shard counts from 0, and must be less than --num_shards.",
    )
    return shard, num_shards


def machines() -> tuple[int, int] | None:
    """How many there are, and the ranks on each. None without a launcher."""
    if local := _from_environment("LOCAL_WORLD_SIZE"):
        return int(os.environ["WORLD_SIZE"]) // local, local
    tasks, nodes = _from_environment("SLURM_STEP_NUM_TASKS") or 1, _from_environment("SLURM_STEP_NUM_NODES") or 1
    return (nodes, tasks // nodes) if tasks > 1 else None


def cluster() -> environments.ClusterEnvironment:
    """That of the launcher which `machines` sees. Lightning would take any SLURM job for one that srun started."""
    if machines() is None:
        return environments.LightningEnvironment()
    if "LOCAL_WORLD_SIZE" in os.environ:
        return environments.TorchElasticEnvironment()
    require("SLURM_NTASKS_PER_NODE" in os.environ, "Give srun --ntasks-per-node, with one task for each GPU.")
    return environments.SLURMEnvironment(auto_requeue=False)


def own_gpu() -> str:
    return f"cuda:{(_from_environment('LOCAL_RANK', 'SLURM_LOCALID') or 0) % torch.cuda.device_count()}"


def _from_environment(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)
