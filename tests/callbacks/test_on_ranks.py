"""The callbacks in a stranger's project on two processes."""

import ctypes
import gc
import math
import os
import time

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_cosmos.callbacks import (
    DivergenceGuard,
    GradClip,
    IterSpeed,
    LossRecord,
    ParameterReport,
    PowerEMA,
    StragglerDetector,
    Watchdog,
)
from lightning_cosmos.errors import InputError, RunError
from lightning_cosmos.parallel import FSDP2Strategy
from tests.commands import on_ranks, run_python
from tests.toy import Batches, Scripted, Toy, make_trainer, scripted, toy_data, toy_loader

pytestmark = pytest.mark.slow


def uneven_ranks():
    trainer = make_trainer(
        GradClip(), LossRecord(), IterSpeed(hit_thres=0), DivergenceGuard(), strategy="ddp", devices=2
    )
    first = [("images", 1, 1, 2), ("images", 1, 1, 2), ("images", 2, 3, 4), ("images", 2, 5, 4)]
    second = [("video", 3, 9, 6), ("video", 3, 9, 6), ("video", 1, math.nan, math.nan), ("images", 4, 2, 4)]
    model = Scripted()
    trainer.fit(
        model, scripted(*(second if trainer.global_rank else first)), scripted((first, second)[trainer.global_rank][0])
    )
    early, late = trainer.logger.rows[2], trainer.logger.rows[4]
    assert (early["train/image_loss"], early["train/video_loss"], early["train/loss"]) == (1, 9, 7)
    assert (early["sample_counter"], early["clip_grad_norm/global"]) == (8, 4)
    assert (late["train/loss"], late["train/video_unstable_count"], late["sample_counter"]) == (3, 1, 17)
    assert "train/video_loss" not in late
    assert (late["clip_grad_norm/nonfinite_steps"], late["val/loss"]) == (1, 7)
    assert model.weight.item() == pytest.approx(-3)


def test_different_modalities_sizes_and_one_nan():
    output = on_ranks(2, uneven_ranks)
    assert output.count("unstable video loss (nan) at iteration 3 on rank 1") == 1


class FlatShardsOnCPU(FSDPStrategy):
    """Lightning's FSDP1, told that its device is the CPU."""

    def _setup_model(self, model):
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Linear})
        options = {"device_id": torch.device("cpu"), "use_orig_params": True, "auto_wrap_policy": policy}
        return FullyShardedDataParallel(model, **options)


class ShardedToy(Toy):
    def configure_model(self):
        for part in (self.net[0], self.net[2], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def record(model, rank=None, **options):
    x, y = toy_data(48)
    rows = [
        slice(8 * n, 8 * n + 8) if rank is None else slice(8 * n + 4 * rank, 8 * n + 4 * rank + 4) for n in range(6)
    ]
    batches, ema = Batches([(x[row], y[row]) for row in rows]), PowerEMA()
    trainer = make_trainer(GradClip(0.5), ema, LossRecord(), ParameterReport(), **options)
    trainer.fit(model, batches, batches)
    assert trainer.global_rank or trainer.logger.hyperparameters["params/total"] == 49
    checkpoint = {"state_dict": Toy().state_dict()}
    ema.on_save_checkpoint(trainer, model, checkpoint)
    reloaded = PowerEMA()
    reloaded.on_load_checkpoint(trainer, model, checkpoint)
    reloaded.on_train_start(trainer, model)
    torch.testing.assert_close(reloaded._average, ema._average, rtol=0, atol=0)
    return trainer.logger.rows, checkpoint["ema_state_dict"]


def sharded_by_lightning():
    expected = record(Toy())
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    rank = int(os.environ["RANK"])
    torch.testing.assert_close(record(ShardedToy(), rank, strategy=strategy, devices=2), expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(
        record(Toy(), rank, strategy=FlatShardsOnCPU(), devices=2), expected, rtol=1e-5, atol=1e-6
    )

    class Forgetful(Toy):
        def configure_model(self):
            self.gain = nn.Parameter(torch.ones(1))
            self.trainer.strategy.shard(self, [])

    with pytest.raises(InputError, match="not sharded.*gain"):
        make_trainer(strategy=FSDP2Strategy(), devices=2).fit(Forgetful(), toy_loader())


def test_lightnings_own_fsdp_strategies():
    on_ranks(2, sharded_by_lightning)


class Slowed(Toy):
    def __init__(self, phase, rank):
        super().__init__()
        self.phase, self.rank = phase, rank
        self.net.insert(2, nn.Linear(8, 8))
        self.net[1].register_forward_hook(self.in_the_middle)

    def configure_model(self):
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            self.trainer.strategy.shard(self, [self.net[0], self.net[2], self.net[3]])

    def dawdle(self, phase):
        if phase == self.phase and self.global_rank == self.rank:
            time.sleep(0.6)

    def in_the_middle(self, module, inputs, output):
        self.dawdle("forward")

    def forward(self, x):
        output = super().forward(x)
        output.register_hook(lambda _: self.dawdle("backward"))
        return output

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.dawdle("dataloader_train")
        return batch

    def on_before_optimizer_step(self, optimizer):
        self.dawdle("optimizer_step")


def slowed_ranks():
    gc.freeze()  # a full collection on one rank would be a real straggler
    for make_strategy in (lambda: "ddp", FSDP2Strategy):
        cases = [("dataloader_train", 1), ("forward", 1), ("backward", 0), ("optimizer_step", 0), ("optimizer_step", 1)]
        for phase, rank in [*cases, (None, None)]:
            detector = StragglerDetector(3, raise_error=True, min_seconds=0.3)
            trainer = make_trainer(detector, strategy=make_strategy(), devices=2, max_steps=3)
            if phase is None:
                trainer.fit(Slowed(phase, rank), toy_loader())
                assert trainer.logger.rows[3] == {"straggler/count": 0}
                continue
            with pytest.raises(RunError, match=rf"rank {rank} takes [\d.]+ s a step in {phase}"):
                trainer.fit(Slowed(phase, rank), toy_loader())
            assert trainer.logger.rows[3] == {"straggler/count": 1, "straggler/rank": rank}


def test_the_slow_rank_is_named_and_not_those_that_wait():
    on_ranks(2, slowed_ranks)


def hang(where):
    class Stuck(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            time.sleep(600 if where == "loader" else 0)
            return toy_data(1)

    class Hanging(Toy):
        def on_before_backward(self, loss):
            if where == "rank" and self.global_rank == 1 and self.global_step == 2:
                time.sleep(600)
            if where == "gil":
                ctypes.PyDLL(None).sleep(600)

    options = {"strategy": "ddp", "devices": 2} if where == "rank" else {}
    loader = torch.utils.data.DataLoader(Stuck(), num_workers=int(where == "loader"))
    make_trainer(Watchdog(15), **options).fit(Hanging(), loader)


@pytest.mark.parametrize(
    "where, expected",
    [
        ("loader", ["rank 0 made no progress for 15 s after iteration 0", "_try_get_data", "in _watch"]),
        ("rank", ["rank 1 made no progress for 15 s after iteration 2", "in on_before_backward", "in backward"]),
        ("gil", ["Timeout", "in on_before_backward"]),
    ],
)
def test_a_hang_ends_the_job_with_all_stacks(tmp_path, where, expected):
    (tmp_path / "job.py").write_text(f"from {__name__} import hang\nhang({where!r})\n")
    output = run_python(tmp_path / "job.py", code=None)  # it returns only when every process has closed the pipe
    assert [text for text in expected if text not in output] == [], output
