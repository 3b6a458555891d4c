"""The bookkeeping around CUDA graphs, on a CPU. `test_gpu.py` runs real ones."""

import weakref

import pytest
import torch

from lightning_cosmos import InputError, build
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from tests.commands import assert_exports_its_average, assert_same_run, fit, on_ranks, options
from tests.networks.fast.tapes import Tape, use_tapes
from tests.tiny_models import randomise

SETTINGS = {"trainer.precision": "bf16-mixed", "data.batch_size": 2, "data.image_fraction": 0.5}
SETTINGS |= {"model.net.attention_head_dim": 16, "trainer.max_steps": 8, "validation.every_n": 5}


@pytest.mark.parametrize("accumulation, fp8", [(1, False), (3, False), (2, True)])
def test_a_run_with_images_video_validation_and_a_resume_is_unchanged(tmp_path, monkeypatch, accumulation, fp8):
    settings = SETTINGS | {"trainer.accumulate_grad_batches": accumulation, "model.fp8": fp8, "model.cuda_graphs": True}
    fit(tmp_path / "plain", settings)  # a CPU has no graphs, and goes on with rounded weights
    use_tapes(monkeypatch)
    fit(tmp_path / "graphs", settings | {"trainer.max_steps": 2})
    fit(tmp_path / "graphs", settings)
    assert Tape.replays == 8 * (1 + 3 * accumulation)  # the rounding; then the forward pass and two blocks' backward
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")
    assert_exports_its_average(tmp_path / "graphs")


def runs_under_ddp(folder):
    settings = SETTINGS | {"trainer.accumulate_grad_batches": 2, "trainer.devices": 2, "preview": None}
    fit(f"{folder}/plain", settings, configs=["ddp"])
    use_tapes(pytest.MonkeyPatch())
    fit(f"{folder}/graphs", settings | {"model.cuda_graphs": True}, configs=["ddp"])
    assert Tape.replays == 8 * 7


@pytest.mark.slow
def test_a_run_under_ddp_is_unchanged(tmp_path):
    on_ranks(2, runs_under_ddp, tmp_path)
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.parametrize("twice", ["forward", "backward"])
def test_a_pass_whose_activations_were_overwritten_is_refused(monkeypatch, twice):
    use_tapes(monkeypatch)
    net = CosmosDiT(num_attention_heads=1, attention_head_dim=16, num_layers=2, text_embed_dim=8, adaln_lora_dim=4)
    net.block_runner, inputs = BlockGraphs(), (torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 3, 8))
    loss = net(*inputs).sum()
    if twice == "forward":
        loss = loss + net(*inputs).sum()
    else:
        loss.backward(retain_graph=True)
    with pytest.raises(InputError, match="one forward and one backward"):
        loss.backward()


def test_clips_of_several_sizes_hold_one_text_and_each_reads_its_own(monkeypatch):
    use_tapes(monkeypatch)
    net = CosmosDiT(num_attention_heads=1, attention_head_dim=16, num_layers=2, text_embed_dim=8, adaln_lora_dim=4)
    net, graphs = randomise(net, 0), BlockGraphs()
    for side in (6, 4, 6, 4):
        inputs, gradients = (torch.randn(1, 16, 1, side, side), torch.ones(1), torch.randn(1, 3, 8)), []
        for net.block_runner in (None, graphs):
            net.zero_grad()
            net(*inputs).square().mean().backward()
            gradients.append([weight.grad.clone() for weight in net.parameters()])
        torch.testing.assert_close(*gradients)
    large, small = (recording.inputs[1] for recording in graphs._recordings.values())
    assert large is small


def test_warming_up_on_a_nan_spoils_no_gradient(monkeypatch):
    use_tapes(monkeypatch)
    monkeypatch.setattr(BlockGraphs, "_record", lambda graphs, key, blocks, *rest: graphs._warm_up(blocks[0], *rest))
    net = CosmosDiT(num_attention_heads=1, attention_head_dim=16, num_layers=2, text_embed_dim=8, adaln_lora_dim=4)
    inputs = (torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 3, 8))
    net(*inputs).sum().backward()
    before = [weight.grad.clone() for weight in net.transformer_blocks.parameters()]
    net.block_runner = BlockGraphs()
    with pytest.raises(KeyError):  # nothing was recorded: a tape, unlike a graph, would run while it records
        net(inputs[0] * torch.nan, *inputs[1:])
    torch.testing.assert_close([weight.grad for weight in net.transformer_blocks.parameters()], before)


def test_they_are_given_up_when_every_step_records_them_again(tmp_path, monkeypatch, capsys):
    settings = SETTINGS | {"validation.every_n": 1, "preview": None, "trainer.accumulate_grad_batches": 2}
    fit(tmp_path / "plain", settings)
    use_tapes(monkeypatch)
    fit(tmp_path / "graphs", settings | {"model.cuda_graphs": True})
    assert capsys.readouterr().out.count("cuda_graphs is") == 1 and Tape.replays == 3 * 7 + 4
    assert_same_run(tmp_path / "graphs", tmp_path / "plain")


def test_their_memory_is_free_for_validation_and_for_previews(tmp_path, monkeypatch):
    use_tapes(monkeypatch)
    trainer, model, data = build("quickstart", options(tmp_path, SETTINGS | {"model.cuda_graphs": True}))
    graphs, alive = weakref.WeakSet(), []

    def look(net, inputs):
        graphs.update([net.block_runner] if isinstance(net.block_runner, BlockGraphs) else [])
        alive.append((net.training, len(graphs)))

    model.net.register_forward_pre_hook(look)
    trainer.fit(model, datamodule=data)
    assert set(alive) == {(True, 1), (False, 0)} and not graphs


def test_a_run_that_cannot_use_them_says_so_once(tmp_path, capsys):
    fit(tmp_path, {"model.cuda_graphs": True})
    assert capsys.readouterr().out.count("cuda_graphs is not used") == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_so_does_one_whose_whole_network_is_compiled(tmp_path, monkeypatch, capsys, compiled):
    use_tapes(monkeypatch)
    settings = SETTINGS | {"model.cuda_graphs": True, "trainer.max_steps": 3, "data.image_fraction": 0}
    trainer, model, data = build("quickstart", options(tmp_path, settings | {"validation": None, "preview": None}))
    if compiled:
        model.net.compile(backend="eager")
    try:
        trainer.fit(model, datamodule=data)
    finally:
        torch.compiler.reset()
    assert capsys.readouterr().out.count("cuda_graphs is not used") == compiled
    assert bool(Tape.replays) != compiled
