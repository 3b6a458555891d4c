import threading

import pytest
import torch
from lightning.pytorch import Trainer

from lightning_cosmos.contracts import TEXT_EMBEDDINGS
from lightning_cosmos.data import SampleSource, StreamDataModule, large_text
from lightning_cosmos.modules import CosmosModule

ROWS = large_text.LARGE_BYTES // (4 * 1024)


class Texts(SampleSource):
    def __len__(self):
        return 8

    def load(self, index, seed):
        return {TEXT_EMBEDDINGS: torch.full((ROWS, 1024), float(index)), "index": index}


def data(workers):
    return StreamDataModule(Texts(), batch_size=2, val_fraction=0, num_workers=workers, seed=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_does_not_pin_gives_plain_tensors(workers):
    (module := data(workers)).setup()
    for _, batch in zip(range(4), module.train_dataloader(), strict=False):
        assert batch[TEXT_EMBEDDINGS][:, -1, -1].tolist() == batch["index"].tolist()


def test_several_batches_are_pinned_at_once_and_keep_their_order(monkeypatch):
    all_began = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda text: (all_began.wait(), -text)[1])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)  # which `set_device` passes over
    batches = [large_text.pinned_apart({TEXT_EMBEDDINGS: torch.full((1, ROWS, 1024), n)}) for n in (1.0, 2.0, 3.0)]
    pinning = [torch.utils.data._utils.pin_memory.pin_memory(batch) for batch in batches]
    assert [large_text.once_pinned(batch)[TEXT_EMBEDDINGS].max() for batch in pinning] == [-1, -2, -3]


def test_text_that_cannot_be_pinned_still_arrives(monkeypatch):
    def refuse(text):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    batch = large_text.pinned_apart({TEXT_EMBEDDINGS: (text := torch.ones(1, ROWS, 1024))})
    assert large_text.once_pinned(torch.utils.data._utils.pin_memory.pin_memory(batch))[TEXT_EMBEDDINGS] is text


class Busy(CosmosModule):
    """Reads each text before and after slow work, so that the host is several micro-batches ahead."""

    def __init__(self):
        super().__init__()
        self.net, self.errors = torch.nn.Linear(1, 1), []

    def loss(self, batch):
        text, index = batch[TEXT_EMBEDDINGS], batch["index"][:, None, None]
        self.errors.append((text - index).abs().max())
        torch.cuda._sleep(20_000_000)
        self.errors.append((text - index).abs().max())
        return self.net.weight.sum()


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_the_gpu_reads_each_text_whole_although_it_is_copied_beside_other_work(monkeypatch, workers):
    stream, used = large_text._copying_stream, []
    monkeypatch.setattr(large_text, "_copying_stream", lambda device: used.append(device) or stream(device))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    Trainer(accelerator="gpu", devices=1, max_steps=4, accumulate_grad_batches=6, **quiet).fit(
        model := Busy(), datamodule=data(workers)
    )
    assert len(used) == 24 and len(model.errors) == 48 and not torch.stack(model.errors).any()
