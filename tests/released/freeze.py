"""Record a release: run it at the released commit, and commit the new folder. Never rewrite an earlier one.

python -m tests.released.freeze tests/released/COMMIT
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.modules import load_module
from tests.released.surface import surface

HALFWAY, STEPS = 15, 40  # the first is inside a logging window of `long_loss_record`
TINY = {
    "model.net.num_layers": 1,
    "model.net.num_attention_heads": 1,
    "model.net.attention_head_dim": 16,
    "model.net.adaln_lora_dim": 2,
    "model.net.patch_size": "[1, 2, 2]",
    "model.text_encoder.max_length": 6,
    "model.scheduler.warm_up_steps": 3,
    "model.optimizer.lr": 0.01,
    "data.root": "clips",
    "data.num_frames": 3,
    "data.height": 8,
    "data.width": 8,
    "data.batch_size": 3,
    "data.image_fraction": 0.3,
    "data.val_fraction": 0.25,
    "trainer.accumulate_grad_batches": 2,
    "trainer.log_every_n_steps": 1,
    "validation.every_n": 10,
    "preview.every_n": 10,
    "preview.steps": 2,
    "preview.num_samples": 1,
    "checkpoint.keep": 1,
}
RUNS = {
    "flow": {},
    "edm": {"model.objective": "EDM", "data.cache": "cache"},
    "lora": {"model.pretrained": "exports/diffusers", "model.lora.rank": 2, "model.lora.alpha": 4},
}
DRAW = {"steps": 3, "guidance": 1.5, "seed": 2}


def cosmos(*arguments):
    assert main([*arguments, "--traceback"]) == 0


def options(name):
    return ["--config=quickstart", *(f"--{key}={value}" for key, value in (TINY | RUNS[name]).items())]


def network_inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((1, 3, 2, 4, 4), (1, 2), (1, 6, 32))]


def write(configs):
    from lightning_cosmos.data import FolderDataModule

    demo = FolderDataModule(demo_files=20, num_frames=6)
    demo.prepare_data()
    shutil.copytree(demo.folder(), "clips")
    cosmos("prepare", *options("edm"))
    curves, tensors = {}, {}
    for name in RUNS:
        for folder, steps in ((name, HALFWAY), ("unbroken", STEPS)):
            cosmos("fit", *options(name), f"--trainer.default_root_dir={folder}", f"--trainer.max_steps={steps}")
        curves[name] = [{key: row[key] for key in row if key != "created_at"} for row in load_metrics("unbroken")]
        shutil.rmtree("unbroken")
        module = load_module(name)
        tensors[f"{name}.clips"] = module.generate(["a red disc moving left", ""], **DRAW)
        tensors[f"{name}.prediction"] = module.net(*network_inputs()).detach().contiguous()
        if name == "flow":
            cosmos("export", name, "exports/diffusers")
            cosmos("export", name, "exports/model.pt")
    cosmos("export", "lora", "exports/adapters.safetensors")
    save_file(tensors, "outputs.safetensors")
    Path("curves.json").write_text("{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in curves.items()) + "\n}\n")
    Path("surface.json").write_text(json.dumps(surface(configs), sort_keys=True) + "\n")


if __name__ == "__main__":
    target, names = Path(sys.argv[1]).resolve(), sorted(path.stem for path in Path("configs").glob("*.yaml"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write(names)
        shutil.copytree(".", target, ignore=shutil.ignore_patterns("job_env.yaml", ".*", "samples"))
