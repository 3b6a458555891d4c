"""`activation_checkpointing: auto`, on a CPU that is given a card's worth of memory."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from lightning_cosmos import contracts
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT, LoRA, Tokenizer
from lightning_cosmos.networks.fast import memory_plan
from lightning_cosmos.networks.fast.memory_plan import MemoryPlan
from tests.commands import column, fit, load_checkpoint
from tests.memory import Allocations
from tests.networks.fast.tapes import Tape, use_tapes
from tests.tiny_models import randomise
from tests.toy import make_trainer

BLOCKS = 12


def train(recompute, capacity, monkeypatch, rank=0):
    """The gradients, the peak of memory, and what each block chose in the last step."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 4}
    model = DiffusionModule(
        net=CosmosDiT(in_channels=4, out_channels=3, num_layers=BLOCKS, **sizes),
        optimizer=functools.partial(torch.optim.SGD, lr=0.01),
        activation_checkpointing=recompute,
        lora=LoRA(rank=rank) if rank else None,
    )
    model.configure_model()
    randomise(model, 0).train()
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    samples = [{"video": draw(3, 4, 16, 16), contracts.TEXT_EMBEDDINGS: draw(5, 16)}]
    gradients, modes, memory = [], [], Allocations()

    def note(*args, mode=MemoryPlan.mode):
        modes.append(mode(*args))
        return modes[-1]

    def look(*_):
        gradients.extend(weight.grad.flatten() for weight in model.parameters() if weight.requires_grad)

    with monkeypatch.context() as patch, memory:
        patch.setattr(memory_plan, "room", lambda device: capacity - memory.now)
        patch.setattr(MemoryPlan, "mode", note)
        trainer = make_trainer(LambdaCallback(on_before_optimizer_step=look), max_steps=1, limit_val_batches=0)
        trainer.fit(model, DataLoader(samples))
    return torch.cat(gradients), memory.peak, modes[-BLOCKS:]


@pytest.mark.parametrize("rank", [0, 2])
def test_it_fills_the_memory_without_passing_it_and_the_gradients_are_the_same(monkeypatch, rank):
    expected, most, _ = train(False, None, monkeypatch, rank)
    least, kept = train(True, None, monkeypatch, rank)[1], []
    for capacity in (1.1 * least, least + 0.3 * (most - least), least + 0.7 * (most - least), 1.2 * most):
        gradients, peak, modes = train("auto", capacity, monkeypatch, rank)
        torch.testing.assert_close(gradients, expected)
        assert 0.7 * min(capacity, most) < peak <= capacity
        kept.append(modes.count(False))
    assert kept == sorted(set(kept)) and kept[-1] == BLOCKS


@pytest.mark.parametrize("room", [0, 1e12])
def test_graphs_wait_until_a_step_is_known_to_fit(tmp_path, monkeypatch, capsys, room):
    settings = {"trainer.precision": "bf16-mixed", "model.net.attention_head_dim": 16, "data.image_fraction": 0}
    settings |= {"preview": None, "validation.every_n": 6}
    fit(tmp_path / "plain", settings)
    use_tapes(monkeypatch)
    monkeypatch.setattr(memory_plan, "room", lambda device: room)
    fit(tmp_path / "auto", settings | {"model.cuda_graphs": True, "model.activation_checkpointing": "auto"})
    assert Tape.replays == (3 * 4 if room else 0)
    assert capsys.readouterr().out.count("1 of 2 blocks are recomputed wholly") == (not room)
    torch.testing.assert_close(*(column(tmp_path / run, "train/loss") for run in ("auto", "plain")), rtol=0, atol=0)
    torch.testing.assert_close(*(dict(load_checkpoint(tmp_path / run)["state_dict"]) for run in ("auto", "plain")))


@pytest.mark.parametrize("encoder_gib, replays", [(6, 0), (1, 3 * 4)])
def test_graphs_leave_room_for_an_encoder_that_runs_in_the_step(tmp_path, monkeypatch, encoder_gib, replays):
    settings = {"trainer.precision": "bf16-mixed", "model.net.attention_head_dim": 16, "data.image_fraction": 0}
    settings |= {"preview": None, "validation.every_n": 6, "model.cuda_graphs": True}
    use_tapes(monkeypatch)
    monkeypatch.setattr(memory_plan, "room", lambda device: 2 * 2**30)
    monkeypatch.setattr(Tokenizer, "memory_gib", encoder_gib, raising=False)
    fit(tmp_path, settings | {"model.activation_checkpointing": "auto"})
    assert Tape.replays == replays


@pytest.mark.parametrize("room", [0, 1e12])
def test_graphs_wait_again_for_a_longer_text(monkeypatch, room):
    plan, block = memory_plan.MemoryPlan(2, graphs=True), torch.nn.Linear(4, 4)
    short, long = ((torch.ones(1, 4), torch.ones(1, rows, 4)) for rows in (2, 8))

    def modes(inputs, room):
        monkeypatch.setattr(memory_plan, "room", lambda device: room)
        return [plan.mode(index, block, inputs, lambda: block(inputs[0])) for index in range(2)]

    plan.updates = 2
    assert modes(short, 1e12) == [False, False] and plan.admits_graphs(short) and not plan.admits_graphs(long)
    assert modes(long, room) == [not room, False] and plan.admits_graphs(long) == bool(room)


@pytest.mark.gpu
def test_room_follows_a_limit_on_the_process():
    device = torch.device("cuda", 0)
    torch.cuda.set_per_process_memory_fraction(2**32 / torch.cuda.mem_get_info()[1])
    try:
        before, held = memory_plan.room(device), torch.empty(2**28, dtype=torch.uint8, device=device)
        assert before < 2**32 and memory_plan.room(device) == pytest.approx(before - len(held))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
