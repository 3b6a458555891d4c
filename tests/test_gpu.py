"""What only a CUDA device can show. Run with `pytest -m gpu`."""

import copy
import pickle
import weakref

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import FSDPStrategy

from lightning_cosmos import build
from lightning_cosmos.callbacks import (
    Checkpointer,
    GPUMemoryMonitor,
    GradClip,
    LossRecord,
    MemorySnapshot,
    ParameterReport,
    PowerEMA,
)
from lightning_cosmos.checkpoints import find_checkpoint, load_checkpoint
from lightning_cosmos.networks.fast import block_graphs, working_weights
from lightning_cosmos.networks.fast import path as fast_path
from tests.commands import assert_exports_its_average, assert_same_run, column, fit, free_port, options
from tests.toy import Batches, Toy, flat_weights, make_trainer, toy_loader

pytestmark = pytest.mark.gpu
ON_GPU = {"trainer.accelerator": "gpu"}


@pytest.fixture(autouse=True)
def _own_process_group(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class ForbidSync(Callback):
    """From after one logging step to before the next."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 10 <= trainer.global_step < 19 else "default")

    def on_exception(self, trainer, pl_module, exception):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("precision, objective", [("bf16-mixed", "EDM"), ("16-mixed", "RectifiedFlow")])
def test_no_host_sync_between_logging_steps(tmp_path, monkeypatch, precision, objective):
    monkeypatch.setattr(block_graphs, "has_graphs", lambda device: False)  # rounded weights alone
    changes = {"trainer.max_steps": 20, "trainer.log_every_n_steps": 10, "trainer.accumulate_grad_batches": 2}
    changes |= {"validation.every_n": 0, "checkpoint.every_n": 0, "grad_clip.clip_norm": 0.01}
    changes |= {"model.cuda_graphs": True}
    changes |= {"trainer.precision": precision, "model.objective": f"lightning_cosmos.diffusion.{objective}"}
    trainer, model, data = build("quickstart", options(tmp_path, ON_GPU | changes))
    trainer.callbacks.insert(0, ForbidSync())
    trainer.fit(model, datamodule=data)
    assert trainer.optimizers[0].param_groups[0]["fused"]
    assert trainer.train_dataloader.pin_memory
    for key in ("timer/forward", "timer/backward", "memory/max_active_gib", "memory/power_draw", "throughput/mfu"):
        assert column(tmp_path, key)[20] > 0

    torch.cuda.set_sync_debug_mode("error")  # the probe does notice a sync
    try:
        with pytest.raises(RuntimeError, match="synchroniz"):
            torch.ones(1, device="cuda").item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


class ForbidRecompilation(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.compiler.set_stance("fail_on_recompile" if trainer.global_step >= 2 else "default")


def test_compiled_blocks_learn_alike_and_compile_once_a_modality(tmp_path):
    changes = ON_GPU | {"data.image_fraction": 0.5, "trainer.max_steps": 8, "trainer.accumulate_grad_batches": 2}
    changes |= {"trainer.precision": "bf16-mixed", "model.net.attention_head_dim": 64}
    fit(tmp_path / "eager", changes)
    compiled = {"model.compile": True, "model.activation_checkpointing": "selective"}
    trainer, model, data = build("quickstart", options(tmp_path / "compiled", changes | compiled))
    trainer.callbacks.append(ForbidRecompilation())
    try:
        trainer.fit(model, datamodule=data)
    finally:
        torch.compiler.set_stance("default")
    assert column(tmp_path / "compiled", "train/loss") == pytest.approx(
        column(tmp_path / "eager", "train/loss"), rel=0.02
    )


@pytest.mark.parametrize("overlays", [[], ["ddp"], ["fp8"]], ids=["single", "ddp", "compiled fp8"])
def test_cuda_graphs_change_nothing_and_need_no_sync(tmp_path, monkeypatch, overlays):
    changes = ON_GPU | {"trainer.devices": 1, "trainer.precision": "bf16-mixed", "trainer.accumulate_grad_batches": 2}
    changes |= {"model.net.attention_head_dim": 64, "model.optimizer.eps": 1e-3, "trainer.max_steps": 25}
    changes |= {"trainer.log_every_n_steps": 10, "validation.every_n": 20, "checkpoint.every_n": 20}
    changes |= {"data.image_fraction": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(block_graphs, "has_graphs", lambda device: False)
        fit(tmp_path / "plain", changes | {"model.cuda_graphs": True}, configs=overlays)

    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    changes |= {"model.cuda_graphs": True}
    fit(tmp_path / "graphs", changes | {"trainer.max_steps": 4}, configs=overlays)
    trainer, model, data = build(["quickstart", *overlays], options(tmp_path / "graphs", changes))
    trainer.callbacks.insert(0, ForbidSync())
    trainer.fit(model, datamodule=data)
    assert len(replays) == 25 * (1 + 2 * 3) + 2 * 4  # each fit ends with a preview, which has graphs of its own
    assert_same_run(tmp_path / "graphs", tmp_path / "plain", 1e-3)
    assert_exports_its_average(tmp_path / "graphs")


@pytest.mark.parametrize("graphs", [False, True])
def test_ddp_waits_for_gradients_that_are_added_in_place(tmp_path, monkeypatch, graphs):
    """The GPU is held up before the blocks' backward pass, so a reduction that does not wait reads too early."""

    def gradients(name, strategy):
        changes = ON_GPU | {"trainer.devices": 1, "trainer.precision": "bf16-mixed", "trainer.strategy": strategy}
        changes |= {"trainer.accumulate_grad_batches": 2, "trainer.max_steps": 4, "model.cuda_graphs": True}
        trainer, model, data = build("quickstart", options(tmp_path / name, changes | {"validation": None}))
        seen = []
        model.on_before_optimizer_step = lambda _: seen.extend(p.grad.flatten().clone() for p in model.parameters())
        trainer.fit(model, datamodule=data)
        return torch.cat(seen)

    def slowly(function):
        return lambda *args: torch.cuda._sleep(5_000_000) or function(*args)

    monkeypatch.setattr(block_graphs, "has_graphs", lambda device: graphs)
    expected = gradients("single", "auto")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", slowly(torch.cuda.CUDAGraph.replay))
    monkeypatch.setattr(working_weights, "_add_product", slowly(working_weights._add_product))
    assert (gradients("ddp", "ddp") - expected).norm() < 1e-3 * expected.norm()
    monkeypatch.setattr(fast_path.FastPath, "_hold_back_reductions", lambda *args: None)  # the test does notice
    assert (gradients("unguarded", "ddp") - expected).norm() > 1e-2 * expected.norm()


def test_ddp_does_not_keep_the_graphs_after_a_run(tmp_path):
    changes = ON_GPU | {"trainer.devices": 1, "trainer.precision": "bf16-mixed", "model.cuda_graphs": True}
    changes |= {"validation": None, "preview": None}  # either would free them
    trainer, model, data = build(["quickstart", "ddp"], options(tmp_path, changes))
    runners = []
    model.net.register_forward_pre_hook(lambda net, inputs: runners.append(weakref.ref(net.block_runner)))
    trainer.fit(model, datamodule=data)
    assert runners and not any(runner() for runner in runners)


@pytest.mark.parametrize("overlay", ["ddp", "fsdp"])
def test_overlays_match_one_device_and_resume(tmp_path, overlay):
    changes = ON_GPU | {"trainer.devices": 1, "trainer.precision": "32-true", "trainer.accumulate_grad_batches": 2}
    changes |= {"model.net.mlp_ratio": 200.0}  # large enough for the page-locked buffers
    fit(tmp_path / "plain", changes)
    fit(tmp_path / overlay, changes | {"trainer.max_steps": 3}, configs=[overlay])
    fit(tmp_path / overlay, changes, configs=[overlay])
    assert_same_run(tmp_path / overlay, tmp_path / "plain", 1e-3)


def test_fsdp_computes_in_bf16_with_compiled_blocks(tmp_path):
    changes = ON_GPU | {"trainer.devices": 1, "data.image_fraction": 0, "model.net.meta_init": True}
    fit(tmp_path / "plain", changes)
    fit(tmp_path / "fsdp", changes | {"model.compile": True}, configs=["fsdp"])
    assert_exports_its_average(tmp_path / "fsdp")
    assert column(tmp_path / "fsdp", "train/loss") == pytest.approx(column(tmp_path / "plain", "train/loss"), rel=0.03)


@pytest.mark.parametrize(
    "overlays, changes",
    [(["ddp"], {}), (["fsdp"], {}), ([], {"model.lora.rank": 4, "model.activation_checkpointing": "selective"})],
    ids=["ddp", "fsdp", "lora"],
)
def test_compiled_fp8_follows_bf16_and_resumes(tmp_path, overlays, changes):
    changes = ON_GPU | changes | {"trainer.devices": 1, "trainer.precision": "bf16-mixed", "data.image_fraction": 0}
    changes |= {"model.net.attention_head_dim": 64, "trainer.accumulate_grad_batches": 2}
    fit(tmp_path / "bf16", changes)
    fit(tmp_path / "fp8", changes | {"trainer.max_steps": 3}, configs=[*overlays, "fp8"])
    fit(tmp_path / "fp8", changes, configs=[*overlays, "fp8"])
    ours, expected = column(tmp_path / "fp8", "train/loss"), column(tmp_path / "bf16", "train/loss")
    assert ours == pytest.approx(expected, rel=0.03) and ours != expected


def test_callbacks_under_lightnings_fsdp(tmp_path):
    results = []
    for strategy in ("auto", FSDPStrategy()):
        folder = tmp_path / str(len(results))
        callbacks = (GradClip(0.5), PowerEMA(), LossRecord(), ParameterReport(), Checkpointer())
        trainer = make_trainer(
            *callbacks, accelerator="gpu", devices=1, strategy=strategy, max_steps=6, default_root_dir=folder
        )
        trainer.fit(Toy(), Batches(list(toy_loader())))
        stored = load_checkpoint(find_checkpoint(folder))
        results.append((trainer.logger.rows, dict(stored["state_dict"]), stored["ema_state_dict"]))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_its_overflows(fused):
    class Overflowing(Toy):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * 1e6

    model = Overflowing(optimizer="AdamW", fused=fused)
    before = flat_weights(copy.deepcopy(model))
    trainer = make_trainer(GradClip(), accelerator="gpu", devices=1, precision="16-mixed", max_steps=2)
    trainer.fit(model, toy_loader())
    assert trainer.precision_plugin.scaler.get_scale() == 2**14
    assert torch.equal(flat_weights(model), before)
    assert trainer.logger.rows[2]["clip_grad_norm/nonfinite_steps"] == 2


def test_memory_monitor_by_hand(monkeypatch):
    monitor = GPUMemoryMonitor()
    torch.empty(1, device="cuda")
    monitor.reset_peak_stats()
    idle = monitor.get_peak_stats().max_active_gib
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    stats = monitor.get_peak_stats()
    assert stats.max_active_gib - idle == pytest.approx(1, abs=0.01)
    assert stats.max_active_pct == pytest.approx(100 * stats.max_active_gib / monitor.device_capacity_gib)
    assert 10 < stats.power_draw < 1500
    assert torch.cuda.get_device_name() in str(monitor) and "\n" not in str(monitor)

    def no_nvml(device):
        raise ModuleNotFoundError("pynvml")

    monkeypatch.setattr(torch.cuda, "power_draw", no_nvml)
    assert monitor.get_peak_stats().power_draw is None


def test_snapshot_of_a_real_out_of_memory_error(tmp_path):
    class Greedy(Toy):
        def on_before_backward(self, loss):
            if self.global_step == 3:
                torch.empty(1 << 40, device=self.device)

    trainer = make_trainer(MemorySnapshot(2), accelerator="gpu", devices=1, default_root_dir=tmp_path)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(Greedy(), toy_loader())
    assert sorted(path.name for path in (tmp_path / "memory_snapshot").iterdir()) == ["iteration_2", "iteration_3"]
    snapshot = pickle.loads((tmp_path / "memory_snapshot/iteration_3/rank0_memory_snapshot.pickle").read_bytes())
    assert [event["size"] for event in snapshot["device_traces"][0] if event["action"] == "oom"] == [4 << 40]
