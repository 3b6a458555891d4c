"""Host memory while pretrained weights load under FSDP, summed over the ranks. Linux only; no GPU needed.

    python benchmarks/pretrained_memory.py [--ranks 1 2 4] [--layers 8]

It counts anonymous memory, since the mapped weight file is one shared copy that the system can drop. On CPUs the
shards themselves stay on the host, so the sum should be one copy of the model at any number of ranks.
"""

import argparse
import os
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.multiprocessing import spawn

from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.predict import files
from lightning_cosmos.parallel import FSDP2Strategy
from lightning_cosmos.runs.wiring import quiet_libraries


def anonymous_mib() -> float:
    lines = Path("/proc/self/smaps").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Anonymous:")) / 1024


class Measured(DiffusionModule):
    def configure_model(self) -> None:
        from torch.distributed import fsdp  # noqa: F401 (so that its import is not counted)

        readings, done = [anonymous_mib()], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                readings.append(anonymous_mib())

        threading.Thread(target=watch, daemon=True).start()
        super().configure_model()
        done.set()
        growth = torch.tensor(max(*readings, anonymous_mib()) - readings[0])
        dist.all_reduce(growth)
        if self.global_rank == 0:
            print(f"{Path(self.pretrained).name:12}{self.trainer.world_size} rank(s): {growth:6.0f} MiB", flush=True)
        dist.destroy_process_group()
        raise SystemExit


def load(rank: int, ranks: int, source: str, port: int) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    quiet_libraries()
    trainer = Trainer(accelerator="cpu", devices=ranks, strategy=FSDP2Strategy(), barebones=True, limit_val_batches=0)
    trainer.fit(Measured(pretrained=source), [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--port", type=int, default=29617)
    options = parser.parse_args()
    net = CosmosDiT(num_attention_heads=8, num_layers=options.layers)
    print(f"One copy of the model: {sum(p.nbytes for p in net.parameters()) / 2**20:.0f} MiB. Peak growth, summed:")
    with tempfile.TemporaryDirectory() as folder:
        files.write_diffusers(net.state_dict(), net.config, f"{folder}/diffusers")
        files.write_native(net.state_dict(), net.config, f"{folder}/model.pt")
        del net
        for name in ("diffusers", "model.pt"):
            for ranks in options.ranks:
                spawn(load, (ranks, f"{folder}/{name}", options.port), nprocs=ranks)


if __name__ == "__main__":
    main()
