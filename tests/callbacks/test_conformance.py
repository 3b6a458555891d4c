"""What every callback owes any Lightning project."""

import itertools
import pickle
import signal
import subprocess
import sys
import threading

import pytest
import torch
from lightning.pytorch import Callback

from lightning_cosmos import callbacks
from tests.callbacks.test_grad_clip import TwoPlayers
from tests.toy import Batches, FailAt, Toy, flat_weights, make_trainer, toy_loader

NAMES = sorted(set(callbacks.__all__) - {"EveryN"})


def blank_sample(module):
    return torch.zeros(1, 3, 2, 2, dtype=torch.uint8)


@pytest.fixture(params=NAMES)
def make(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = (str(tmp_path / f"checkpoints-{n}") for n in itertools.count())

    def make():
        options = {
            "Checkpointer": {"every_n": 2, "dirpath": next(folders)},
            "GradClip": {"clip_norm": 1e6},
            "IterSpeed": {"hit_thres": 1},
            "MemorySnapshot": {"every_n": 2},
            "SamplePreview": {"every_n": 2, "sample_fn": blank_sample},
            "StragglerDetector": {"report_freq": 2},
            "TorchProfiler": {"profile_freq": 4},
            "Validation": {"every_n": 2, "on_start": True},
        }
        return getattr(callbacks, request.param)(**options.get(request.param, {}))

    return make


def trained(*chosen, **options):
    model = Toy()
    trainer = make_trainer(*chosen, **{"max_steps": 6, **options})
    trainer.fit(model, toy_loader(), toy_loader(8))
    return flat_weights(model), trainer


def exact_rows(trainer):
    rows = trainer.logger.rows.items()
    return {step: {k: v for k, v in row.items() if not k.startswith(("timer", "throughput"))} for step, row in rows}


@pytest.mark.parametrize("options", [{"logger": False}, {"accumulate_grad_batches": 3}, {"log_every_n_steps": 0}])
def test_it_leaves_training_as_it_was(make, options):
    assert torch.equal(trained(make(), **options)[0], trained(**options)[0])


def test_manual_optimization_with_batches_that_are_no_tensors(make):
    model = TwoPlayers()
    make_trainer(make()).fit(model, Batches(["a", "b", "c"]))
    assert model.first.item() == -30


def test_a_second_fit_of_the_same_trainer_continues(make):
    model, trainer = Toy(), make_trainer(make(), log_every_n_steps=5)
    trainer.fit(model, toy_loader(28))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, toy_loader(28))
    unbroken = make_trainer(make(), log_every_n_steps=5, max_epochs=2)
    unbroken.fit(Toy(), toy_loader(28))
    assert trainer.global_step == 14 and exact_rows(trainer) == exact_rows(unbroken)


def test_a_second_trainer_starts_afresh(make, tmp_path):
    callback = make()
    first = trained(callback, max_steps=5)[1]
    if isinstance(callback, callbacks.Checkpointer):
        callback.dirpath = str(tmp_path / "another")
    assert exact_rows(trained(callback, max_steps=5)[1]) == exact_rows(first)


def test_it_pickles_before_during_and_after_a_run(make):
    callback = pickle.loads(pickle.dumps(make()))

    class Pickler(Callback):
        def on_train_batch_end(self, *_):
            self.copy = pickle.loads(pickle.dumps(callback))

    pickler = Pickler()
    trained(callback, pickler)
    assert type(pickler.copy) is type(pickle.loads(pickle.dumps(callback))) is type(callback)


def test_two_instances_train_save_and_resume(make, tmp_path):
    if isinstance(make(), callbacks.StepProgressBar):
        pytest.skip("Lightning allows one progress bar")
    trained(make(), make(), max_steps=16)[1].save_checkpoint(tmp_path / "a.ckpt")
    model = Toy()
    make_trainer(make(), make(), max_steps=18).fit(
        model, toy_loader(), ckpt_path=tmp_path / "a.ckpt", weights_only=True
    )
    bare = Toy()
    make_trainer(max_steps=18).fit(bare, toy_loader(), ckpt_path=tmp_path / "a.ckpt")
    assert torch.equal(flat_weights(model), flat_weights(bare))


def test_an_exception_leaves_no_thread_handler_hook_or_profiler(make, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]
        return handlers, torch.autograd.profiler._is_profiler_enabled

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    before, threads, model = state(), set(threading.enumerate()), Toy()
    with pytest.raises(ZeroDivisionError):
        make_trainer(make(), FailAt(3)).fit(model, toy_loader(), toy_loader(8))
    assert set(threading.enumerate()) <= threads
    assert state() == before
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_importing_them_loads_no_optional_library():
    heavy = {"wandb", "s3fs", "av", "triton", "diffusers", "transformers", "matplotlib"}
    code = "import sys, lightning.pytorch; old = set(sys.modules); import lightning_cosmos.callbacks; "
    code += f"print(sorted((set(sys.modules) - old) & {heavy}))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
