"""Notices when a private part of Lightning or torch that we lean on has changed.

Validation, the loop's counters, unscaling, hooks, autograd's state and the allocator's history are pinned by what they
do, in their own tests.
"""

import inspect
import re
import signal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import FSDPStrategy

from lightning_cosmos import build, internals
from lightning_cosmos.callbacks import Checkpointer
from tests.commands import REPOSITORY, options
from tests.toy import Toy, make_trainer, toy_loader


def test_attributes():
    model, trainer = Toy(), make_trainer(max_steps=9, plugins=SLURMEnvironment(auto_requeue=False))
    assert internals.attached_trainer(model) is None
    internals.stop_at_step(trainer, 3)
    trainer.fit(model, toy_loader())
    assert internals.attached_trainer(model) is trainer and trainer.global_step == 3
    assert isinstance(internals.cluster_environment(trainer), SLURMEnvironment)
    assert {"state_dict", "optimizer_states", "loops"} <= internals.dump_checkpoint(trainer).keys()
    assert [internals.saves_fsdp1_shards(FSDPStrategy(state_dict_type=kind)) for kind in ("full", "sharded")] == [0, 1]


def test_save_hyperparameters_is_noticed_even_if_it_keeps_nothing():
    class Ignores(Toy):
        def __init__(self, key):
            super().__init__()
            self.save_hyperparameters(ignore="key")

    assert internals.chose_hyperparameters(Ignores("a")) and not internals.chose_hyperparameters(Toy())


def test_lightnings_signal_handlers_can_be_kept_out():
    class Look(Callback):
        def on_train_start(self, trainer, pl_module):
            seen.append(signal.getsignal(signal.SIGTERM) is before)

    seen, before, trainer = [], signal.getsignal(signal.SIGTERM), make_trainer(Look())
    with internals.without_lightning_signal_handlers(trainer):
        trainer.fit(Toy(), toy_loader())
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Toy(), toy_loader())
    assert seen == [True, False]


def test_the_allocator_history_takes_our_arguments():
    parameters = inspect.signature(torch.cuda.memory._record_memory_history_impl).parameters
    assert {"enabled", "max_entries", "stacks"} <= parameters.keys() and callable(torch.cuda.memory._snapshot)


def test_the_wandb_logger_keeps_its_arguments_where_we_look(tmp_path):
    logger = WandbLogger(save_dir=tmp_path)
    before = set(logger._wandb_init)
    internals.leave_out_anonymous(logger)
    assert before - set(logger._wandb_init) == {"anonymous"}


def test_no_other_file_reaches_into_them():
    private = re.compile(r"\b(?:trainer|torch|strategy|fit_loop|scaler|optimizer)(?:\.\w+)*\._(?!_)")
    users = {path.name for path in (REPOSITORY / "lightning_cosmos").rglob("*.py") if private.search(path.read_text())}
    assert users == {"internals.py"}


def test_the_loops_are_patched_only_for_an_ordinary_loader_and_only_while_it_trains(tmp_path):
    def patched(trainer):
        loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop)
        return [name for loop in loops for name in vars(loop) if callable(getattr(type(loop), name, None))]

    seen = []
    look = LambdaCallback(on_train_start=lambda trainer, _: seen.append(len(patched(trainer))))
    ours, model, data = build("quickstart", options(tmp_path / "ours", {"trainer.callbacks": look, "preview": None}))
    ours.fit(model, datamodule=data)
    theirs = make_trainer(Checkpointer(), look, default_root_dir=tmp_path / "theirs")
    theirs.fit(Toy(), toy_loader())
    assert seen == [0, 3] and patched(theirs) == []


def test_what_the_fast_path_reads_of_torch(monkeypatch):
    first, second, layer = torch.ones(1), torch.ones(2), torch.nn.Linear(1, 1)
    assert [len(each) for each in internals.tensors_in(((first, 3), {"key": [second]}))] == [1, 2]
    assert not internals.is_compiled(layer)
    layer.compile()
    assert internals.is_compiled(layer)
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    assert cache_dir() == internals.default_compiler_cache()


def test_the_quick_walks_find_what_torch_finds():
    nn = torch.nn
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ModuleDict({"a": nn.Sequential(nn.LayerNorm(2)), "b": None}))
    assert set(internals.parts_of(net)) == set(net.modules())
    assert sorted(map(id, internals.weights_of(net))) == sorted(map(id, net.parameters()))
