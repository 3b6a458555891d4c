import gzip
import json
import logging

import pytest
import torch
import yaml
from PIL import Image
from torch import nn

from lightning_cosmos.callbacks import (
    GPUMemoryMonitor,
    JobInfo,
    MemorySnapshot,
    OptimizerMonitor,
    ParameterReport,
    SamplePreview,
    TorchProfiler,
)
from tests.callbacks.test_grad_clip import TwoPlayers
from tests.toy import Batches, Toy, make_trainer, toy_loader


def test_row_n_has_the_rate_that_update_n_used():
    class Scheduled(Toy):
        def configure_optimizers(self):
            groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "weight_decay": 0.5}]
            optimizer = torch.optim.SGD(groups, lr=0.001)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: done + 1)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    trainer = make_trainer(OptimizerMonitor(), max_steps=4, accumulate_grad_batches=2)
    trainer.fit(Scheduled(), toy_loader())
    assert trainer.logger.column("optim/lr_1") == pytest.approx({2: 0.002, 4: 0.004})
    assert (trainer.logger.rows[2]["optim/weight_decay_0"], trainer.logger.rows[2]["optim/weight_decay_1"]) == (0, 0.5)


def test_groups_are_numbered_through_all_optimizers():
    trainer = make_trainer(OptimizerMonitor())
    trainer.fit(TwoPlayers(), Batches([0]))
    assert (trainer.logger.rows[2]["optim/lr_0"], trainer.logger.rows[2]["optim/lr_1"]) == (1, 2)


def test_parameter_counts(caplog):
    model = Toy()
    model.net[2].requires_grad_(False)
    assert ParameterReport.count(nn.ModuleList([model, model.net[0]])) == (49, 40, 9)
    trainer = make_trainer(ParameterReport(), max_steps=1)
    with caplog.at_level(logging.DEBUG, "lightning_cosmos"):
        trainer.fit(model, toy_loader())
    assert trainer.logger.hyperparameters == {"params/total": 49, "params/trainable": 40, "params/frozen": 9}
    assert "frozen    net.2.bias" in caplog.text


def test_gpu_tools_are_quiet_on_cpu(tmp_path, capsys):
    monitor = GPUMemoryMonitor()
    trainer = make_trainer(monitor, MemorySnapshot(1), max_steps=2, default_root_dir=tmp_path)
    trainer.fit(Toy(), toy_loader())
    assert not trainer.logger.rows and not list(tmp_path.iterdir()) and not capsys.readouterr().out
    assert monitor.get_peak_stats() is None and str(monitor) == "No GPU in use"


@pytest.mark.parametrize("every, traced", [(5, [5, 10]), (1, range(1, 13))])
def test_the_profiler_traces_exactly_the_named_step(tmp_path, every, traced):
    class Labelled(Toy):
        def training_step(self, batch, batch_idx):
            with torch.profiler.record_function(f"update {self.global_step + 1}"):
                return super().training_step(batch, batch_idx)

    profilers = (
        TorchProfiler(every, record_shapes=True),
        TorchProfiler(2, target_ranks=[1], save_dir=str(tmp_path / "no")),
    )
    make_trainer(*profilers, max_steps=12, accumulate_grad_batches=2, default_root_dir=tmp_path).fit(
        Labelled(), toy_loader()
    )
    assert len(list(tmp_path.rglob("*.gz"))) == len(traced)
    for step in traced:
        trace = json.loads(
            gzip.decompress((tmp_path / f"torch_trace/iteration_{step}/rank0_trace.json.gz").read_bytes())
        )
        assert [e["name"] for e in trace["traceEvents"] if e.get("name", "").startswith("update ")] == [
            f"update {step}"
        ] * 2


def test_job_info_reads_only_its_allow_list(tmp_path, monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "4711.server")
    monkeypatch.setenv("SLURM_JWT", "top-secret")
    trainer = make_trainer(JobInfo(), max_steps=1, default_root_dir=tmp_path)
    trainer.fit(Toy(), toy_loader())
    text = (tmp_path / "job_env.yaml").read_text()
    info = yaml.safe_load(text)
    assert (info["PBS_JOBID"], info["torch"], info["world_size"]) == ("4711.server", torch.__version__, 1)
    assert "top-secret" not in text
    assert trainer.logger.hyperparameters == {f"JOB_INFO/{key}": value for key, value in info.items()}


def test_previews_are_gifs_of_the_samples(tmp_path):
    clips = torch.zeros(2, 3, 3, 96, 96, dtype=torch.uint8)
    for frame in range(3):
        clips[1, frame, frame] = 255
    make_trainer(SamplePreview(2, sample_fn=lambda _: clips), max_steps=3, default_root_dir=tmp_path).fit(
        Toy(), toy_loader()
    )
    assert sorted(path.name for path in (tmp_path / "samples").iterdir()) == [
        "iter_000000002.gif",
        "iter_000000003.gif",
    ]
    with Image.open(tmp_path / "samples/iter_000000003.gif") as gif:
        for frame, colour in enumerate([(255, 0, 0), (0, 255, 0), (0, 0, 255)]):
            gif.seek(frame)
            assert [gif.convert("RGB").getpixel((x, 48)) for x in (48, 144)] == [(0, 0, 0), colour]
