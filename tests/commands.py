"""Small runs of the real command, in this process or in others."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.modules import export_run
from lightning_cosmos.networks import CosmosDiT

REPOSITORY = Path(__file__).parent.parent
SMALL = {
    # As the released models train.
    "model.optimizer": "torch.optim.AdamW",
    "model.optimizer.lr": 0.003,
    "model.objective.prediction": "velocity",
    "model.objective.shift": 2.0,
    "model.conditioning.frame_probabilities": [0.4, 0.3, 0.3],
    "model.scheduler.f_min": 1.0,
    "model.net.num_layers": 2,
    "model.net.num_attention_heads": 2,
    "model.net.attention_head_dim": 12,
    "model.net.adaln_lora_dim": 3,  # fewer rows than ranks, in some layouts
    "model.scheduler.warm_up_steps": 3,
    "data.demo_files": 20,
    "data.num_frames": 3,
    "data.height": 8,
    "data.width": 8,
    "data.batch_size": 4,
    "trainer.max_steps": 6,
    "trainer.log_every_n_steps": 2,
    "validation.every_n": 3,
    "preview.steps": 2,
    "preview.num_samples": 2,
    "checkpoint.every_n": 2,
}
LAYOUTS = {
    "single": ((), {}),
    "ddp": (("ddp",), {"trainer.devices": 2}),
    "fsdp": (("fsdp",), {"trainer.devices": 2, "trainer.precision": "32-true"}),
    "hsdp": (("fsdp",), {"trainer.devices": 4, "trainer.precision": "32-true", "trainer.strategy.shard_size": 2}),
}


def options(run, changes=None):
    changes = changes or {}
    off = tuple(f"{key}." for key, value in changes.items() if value is None)
    kept = {key: value for key, value in SMALL.items() if not key.startswith(off)}
    return {**kept, "trainer.default_root_dir": str(run), **changes}


def arguments(run, changes=None, layout="single", configs=()):
    """The global batch is the same in every layout, unless `changes` sets the batch size."""
    overlays, settings = LAYOUTS[layout]
    values = options(run, {"data.batch_size": 4 // settings.get("trainer.devices", 1), **settings, **(changes or {})})
    flags = [f"--{key}={v if isinstance(v, str | Path) else json.dumps(v)}" for key, v in values.items()]
    return ["fit", *(f"--config={name}" for name in ("quickstart", *overlays, *configs)), *flags]


def fit(run, changes=None, configs=()):
    assert main([*arguments(run, changes, configs=configs), "--traceback"]) == 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(*command, env=None, cwd=None):
    """A Python process that leads its own group. All of the group is gone afterwards."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(REPOSITORY), *sys.path[1:]]), **(env or {})}
    for name in ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "PL_GLOBAL_SEED"):
        environment.pop(name, None)
    environment["MASTER_PORT"] = str(free_port())
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], env=environment, cwd=cwd, start_new_session=True, **pipes
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def finish(process, code=0, timeout=400):
    output = process.communicate(timeout=timeout)[0]
    assert process.returncode == code if code is not None else process.returncode != 0, output
    return output


def run_python(*command, code=0, env=None):
    """`code=None` expects any failure."""
    with started(*command, env=env) as process:
        return finish(process, code)


def cosmos(args, code=0, env=None):
    return run_python("-m", "lightning_cosmos", *args, code=code, env=env)


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def column(run, key):
    return {row["global_step"]: row[key] for row in load_metrics(run) if key in row}


def assert_same_run(actual, expected, tolerance=0.0):
    """Weights, their average, the optimizer's state, and every row that does not measure time."""
    ours, theirs = load_checkpoint(actual), load_checkpoint(expected)
    assert ours["global_step"] == theirs["global_step"]
    close = {"rtol": tolerance, "atol": tolerance}
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(dict(ours[key]), dict(theirs[key]), **close)
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"], **close)
    for key in ("train/loss", "train/image_loss", "clip_grad_norm/global", "optim/lr_0", "epoch"):
        assert column(expected, key)
        torch.testing.assert_close(column(actual, key), column(expected, key), **close)
    counted = {row["global_step"]: row["sample_counter"] for row in load_metrics(expected) if "train/loss" in row}
    assert counted.items() <= column(actual, "sample_counter").items()
    validated, reference = column(actual, "val/loss"), column(expected, "val/loss")
    torch.testing.assert_close({step: validated[step] for step in reference}, reference, **close)


def assert_exports_its_average(run):
    exported = CosmosDiT.from_pretrained(export_run(run, run / "export")).state_dict(prefix="net.")
    torch.testing.assert_close(dict(exported), dict(load_checkpoint(run)["ema_state_dict"]), rtol=0, atol=0)


def on_ranks(count, function, *args):
    """Call a test module's function in `count` processes under torchrun. Its assertions hold on every rank."""
    call = f"from {function.__module__} import {function.__name__} as f; f(*{[str(arg) for arg in args]!r})"
    call += "; import time; time.sleep(0.2)"  # gloo's thread aborts if Python exits before it has freed its last tensor
    launch = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    return run_python("-m", "torch.distributed.run", *launch, sys.executable, "-c", call)


def cosmos_on_ranks(count, *commands):
    """One after another in the same processes, which take longer to start than a small run takes."""
    return on_ranks(count, run_each, *map(json.dumps, commands))


def run_each(*commands):
    for command in commands:
        assert main([*json.loads(command), "--traceback"]) == 0
