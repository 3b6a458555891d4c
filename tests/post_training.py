"""The shipped post-training configs on a CPU, with tiny models in place of the released ones."""

import json
from pathlib import Path

import torch

from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from tests.media.clips import numbered, write_clip, write_image

SMALL = {
    "trainer.accelerator": "cpu",
    "trainer.precision": "32-true",
    "trainer.max_steps": 4,
    "trainer.log_every_n_steps": 1,
    "model.compile": False,
    "model.optimizer.lr": 0.01,
    "model.scheduler.warm_up_steps": 0,
    "data.num_frames": 9,
    "data.fps": None,
    "data.height": 32,
    "data.width": 32,
    "data.clip_stride": 9,
    "data.num_workers": 0,
    "validation.every_n": 4,
    "validation.on_start": False,
    "preview": None,
    "checkpoint.every_n": 2,
}


def write_footage(root):
    """Three clips of two files, and an image without a caption."""
    write_clip(root / "videos/long.mp4", numbered(18), fps=10)
    write_clip(root / "videos/short.mp4", numbered(9)[:, ::-1], fps=10)
    write_image(root / "images/cat.png")
    (root / "metas").mkdir()
    (root / "metas/long.txt").write_text("a cat pans past")
    (root / "metas/short.txt").write_text("upside down")
    return root


def flags(base, root, config="predict2_2b_lora", **groups):
    """`data={"cache": X}` gives `--data.cache=X`. A base is required, so that no test asks the hub for a real one."""
    values = {**SMALL, "model.pretrained": base, "data.root": root}
    values |= {f"{group}.{key}": value for group, changes in groups.items() for key, value in changes.items()}
    return [
        f"--config={config}",
        *(f"--{k}={v if isinstance(v, str | Path) else json.dumps(v)}" for k, v in values.items()),
    ]


def cosmos(*arguments):
    assert main([*map(str, arguments), "--traceback"]) == 0


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def fit(run, options):
    cosmos("fit", *options, f"--trainer.default_root_dir={run}")
    return run


def losses(run):
    rows = [row[key] for row in load_metrics(run) for key in ("train/loss", "val/loss") if key in row]
    assert len(rows) > 1
    return torch.tensor(rows)
