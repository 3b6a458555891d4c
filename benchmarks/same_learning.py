"""The fast paths must learn what eager float32 learns: a 40M model, 300 steps on real footage, on a GPU.

Then the same for a LoRA on that model.

python -m benchmarks.same_learning
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_cosmos.loggers import load_metrics
from tests.footage import CLIPS, footage

NET = {"num_attention_heads": 4, "attention_head_dim": 128, "num_layers": 8, "adaln_lora_dim": 64}
COMMON = {f"model.net.{name}": value for name, value in NET.items()}
COMMON |= {"data.num_frames": 5, "data.height": 48, "data.width": 48, "data.batch_size": 8, "data.clip_stride": 5}
COMMON |= {"model.optimizer.lr": 3e-4, "model.scheduler.warm_up_steps": 30, "trainer.max_steps": 300}
COMMON |= {"validation": None, "preview": None, "log_level": "WARNING"}
PATHS = {
    "eager float32": ["--trainer.precision=32-true"],
    "bf16 fast path": ["--model.compile=true", "--model.cuda_graphs=true"],
    "fp8": ["--config=fp8", "--model.cuda_graphs=true"],
}
LORA = ["--model.lora.rank=16", "--model.optimizer.lr=1e-3", "--seed_everything=1"]


def compare(title: str, command: list[str], folder: str) -> None:
    runs = [[*command, *extra, f"--trainer.default_root_dir={folder}/{name}"] for name, extra in PATHS.items()]
    processes = [subprocess.Popen(run) for run in runs]
    if sum(abs(process.wait()) for process in processes):
        sys.exit("A run failed.")
    losses = {name: [row["train/loss"] for row in load_metrics(f"{folder}/{name}")] for name in PATHS}
    print(f"{title}: mean loss of each 50 steps, and the largest deviation from float32")
    for name, values in losses.items():
        worst = max(abs(value / exact - 1) for value, exact in zip(values, losses["eager float32"], strict=True))
        print(f"{name:16}{' '.join(f'{value:.5f}' for value in values)}  {worst:.2%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data")).mkdir()
        for clip in CLIPS:
            shutil.copy(footage(clip), data)
            (data / clip).with_suffix(".txt").write_text(clip)
        command = [sys.executable, "-m", "lightning_cosmos", "fit", "--config=shapes", f"--data.root={data}"]
        command += [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in COMMON.items()]
        compare("All weights", command, f"{folder}/full")
        for caption in data.glob("*.txt"):  # something new for the adapters to learn
            caption.write_text(caption.name[::-1])
        compare("LoRA", [*command, *LORA, f"--model.init_from={folder}/full/eager float32"], f"{folder}/lora")


if __name__ == "__main__":
    main()
