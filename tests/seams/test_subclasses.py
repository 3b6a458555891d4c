"""Subclasses start from released weights, and come back from a checkpoint or an export as they were."""

import enum
import functools
import re
from dataclasses import field, make_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lightning_cosmos import InputError, build
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import find_checkpoint, load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.diffusion import EDM, Conditioning
from lightning_cosmos.modules import DiffusionModule, export_run, load_module
from lightning_cosmos.networks import CosmosDiT, HashTextEncoder, LoRA
from lightning_cosmos.networks.predict.layers import Block
from lightning_cosmos.parallel import FSDP2Strategy
from tests import tiny_models
from tests.commands import on_ranks, options, run_python
from tests.seams.own_condition import PoseDiT
from tests.tiny_models import ARCHITECTURE, call_diffusers, without_torchvision
from tests.toy import Batches, make_trainer

POSE, DEPTH = torch.tensor([[0.3], [-2.0]]), torch.linspace(-1, 1, 2 * 2 * 3 * 4 * 6).view(2, 2, 3, 4, 6)


class DepthDiT(CosmosDiT):
    def __init__(self, depth_channels=2, in_channels=17, **kwargs):
        super().__init__(in_channels=in_channels + depth_channels, **kwargs)

    def forward(self, x_BCTHW, *args, depth, **kwargs):
        return super().forward(torch.cat([x_BCTHW, depth], 1), *args, **kwargs)


class GatedDiT(PoseDiT):
    """It has made its own start neutral, and has a buffer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("reach", torch.tensor(2.0), persistent=False)

    def forward(self, x, timestep, text, *, pose, **masks):
        return CosmosDiT.forward(self, x, timestep, text + self.gate * self.pose(pose * self.reach)[:, None], **masks)


class DeeperDiT(CosmosDiT):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.transformer_blocks.append(Block(2, 16, 16, 2.0, 4))


class SameDiT(CosmosDiT):
    pass


NETS = {PoseDiT: {"pose": POSE}, DepthDiT: {"depth": DEPTH}, GatedDiT: {"pose": POSE}, DeeperDiT: {}, SameDiT: {}}
SGD = functools.partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tiny_models.transformer().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return str(folder)


def output(net):
    x, timestep, text, *masks = tiny_models.inputs().values()
    return net(x, timestep, text, condition_mask=masks[0], padding_mask=masks[1], **NETS.get(type(net), {})).detach()


def train(module, run, steps=3, **options):
    x, _, text, *_ = tiny_models.inputs().values()
    batches = Batches(
        [{"video": x, "t5_text_embeddings": text, "pose": POSE, "depth": DEPTH, "sample_seed": [1, 2]}] * 9
    )
    trainer = make_trainer(Checkpointer(), max_steps=steps, default_root_dir=run, **options)
    trainer.fit(module, batches, ckpt_path=find_checkpoint(run))
    return module


def tuned(kind, base, meta_init=True, **options):
    torch.manual_seed(0)
    net, conditioning = kind(**ARCHITECTURE, meta_init=meta_init), Conditioning(text_dropout=0.0)
    options |= {"extra_inputs": list(NETS[kind]), "conditioning": conditioning, "optimizer": SGD}
    return DiffusionModule(net=net, pretrained=base, **options)


@pytest.mark.parametrize("way", ["from_pretrained", "module", "meta", "lora"])
@pytest.mark.parametrize("kind", NETS)
def test_a_subclass_starts_at_the_outputs_of_diffusers(base, kind, way, capsys):
    if way == "from_pretrained":
        net = kind.from_pretrained(base)
    else:
        module = tuned(kind, base, way != "module", lora=LoRA(rank=2) if way == "lora" else None)
        module.configure_model()
        net = module.net
    expected = call_diffusers(without_torchvision(tiny_models.transformer()), **tiny_models.inputs())
    assert_close(output(net), expected, rtol=1e-4, atol=1e-4)
    named = {PoseDiT: "pose.2.weight", DepthDiT: "patch_embed", GatedDiT: "gate", DeeperDiT: "transformer_blocks.2"}
    printed = capsys.readouterr().out
    assert named[kind] in printed if kind in named else "New or wider" not in printed


@pytest.mark.parametrize("lora", [None, LoRA(rank=2, alpha=6)], ids=["full", "lora"])
@pytest.mark.parametrize("kind", NETS)
def test_its_new_parts_learn_resume_reopen_and_export(base, tmp_path, kind, lora, capsys):
    start = tuned(kind, base, lora=lora)
    start.configure_model()
    module = train(tuned(kind, base, lora=lora), tmp_path / "run")
    before, after = start.net.state_dict(), module.net.state_dict()
    new = [name for name in module.net.added_weights() if "norm" not in name]
    for name in new + ["patch_embed.proj.weight"] * (kind is DepthDiT):
        assert not torch.equal(before[name], after[name]), name
    assert ("net.proj_out.weight" in load_checkpoint(tmp_path / "run")["state_dict"]) == (lora is None)

    resumed = [train(tuned(kind, base, lora=lora), tmp_path / "resumed", steps) for steps in (1, 3)][-1]
    file = find_checkpoint(tmp_path / "run")
    for other in (resumed, load_module(file), DiffusionModule.load_from_checkpoint(file, weights_only=True)):
        assert type(other.net) is kind and torch.equal(output(other.net), output(module.net))

    capsys.readouterr()
    for name in ("folder", "model.pt"):
        exported = export_run(file, tmp_path / name)
        assert_close(output(kind.from_pretrained(exported, in_channels=17)), output(module.net), rtol=1e-4, atol=1e-4)
        warning = capsys.readouterr().err
        assert "without your subclass's code" in warning and (not new or "will not use" in warning)


def test_a_lora_file_is_joined_by_the_new_parts(base, tmp_path, capsys):
    module = train(tuned(PoseDiT, base, lora=LoRA(rank=2)), tmp_path)
    file = export_run(tmp_path, tmp_path / "adapters.safetensors")
    assert all(".lora_" in name for name in load_file(file)) and "no place for net.pose" in capsys.readouterr().err
    assert_close(load_file(f"{file}.extra.safetensors"), dict(module.net.pose.state_dict(prefix="net.pose.")))


def under_fsdp(base, folder):
    for kind in (PoseDiT, DepthDiT):
        for steps in (1, 3):
            module = tuned(kind, base, lora=LoRA(rank=2))
            train(module, f"{folder}/{kind.__name__}", steps, devices=2, strategy=FSDP2Strategy())


@pytest.mark.slow
def test_new_parts_start_and_learn_alike_under_fsdp(base, tmp_path):
    on_ranks(2, under_fsdp, base, tmp_path)
    for kind in (PoseDiT, DepthDiT):
        alone = train(tuned(kind, base, lora=LoRA(rank=2)), tmp_path / f"one-{kind.__name__}")
        assert_close(load_module(tmp_path / kind.__name__).state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)


class Huber(EDM):
    def __init__(self, delta, **kwargs):
        super().__init__(**kwargs)
        self.threshold = delta

    def errors(self, *args):
        return {"loss": super().errors(*args)["loss"].add(self.threshold**2).sqrt()}


class WithHead(DiffusionModule):
    """It chooses its objective itself, and has a layer beside the network."""

    def __init__(self, hidden=3, note=None, **kwargs):
        super().__init__(objective=Huber(0.25, p_std=0.5), **kwargs)
        self.head, self.note = nn.Linear(hidden, 1), note

    def loss(self, batch):
        return super().loss(batch)["loss"] + self.head.weight.square().sum()


def test_a_module_keeps_its_own_arguments_and_layers(base, tmp_path, capsys):
    module = train(WithHead(5, note={"a": [1]}, pretrained=base, optimizer=SGD), tmp_path)
    for other in (load_module(tmp_path), WithHead.load_from_checkpoint(find_checkpoint(tmp_path), weights_only=True)):
        assert (type(other), other.note, other.objective.threshold) == (WithHead, {"a": [1]}, 0.25)
        assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert "Warning" not in capsys.readouterr().err
    export_run(tmp_path, tmp_path / "out")
    assert "no place for head.weight, head.bias" in capsys.readouterr().err
    assert_close(load_file(tmp_path / "out/extra.safetensors"), dict(module.head.state_dict(prefix="head.")))
    assert torch.equal(output(CosmosDiT.from_pretrained(tmp_path / "out")), output(module.net))


def test_an_objective_keeps_its_own_arguments_and_those_of_its_base(base, tmp_path):
    train(DiffusionModule(pretrained=base, objective=Huber(0.5, p_std=0.7)), tmp_path)
    objective = load_module(tmp_path).objective
    assert (type(objective), objective.threshold, objective.p_std) == (Huber, 0.5, 0.7)


def test_what_cannot_be_recorded_is_named_and_can_be_given_again(base, tmp_path, capsys):
    train(WithHead(note=torch.ones(1), pretrained=base), tmp_path / "a")
    assert load_module(tmp_path / "a").note is None and "could not record `note`" in capsys.readouterr().err
    assert load_module(tmp_path / "a", note=7).note == 7 and "Warning" not in capsys.readouterr().err

    train(DiffusionModule(pretrained=base, objective=Huber(torch.tensor(0.5))), tmp_path / "b")
    with pytest.raises(InputError, match=r"could not record its `objective`.*objective=\.\.\."):
        load_module(tmp_path / "b")
    assert load_module(tmp_path / "b", objective=(given := Huber(0.5))).objective is given


NOTEBOOK = """
import sys, torch
from lightning_cosmos import build
from lightning_cosmos.diffusion import EDM
from lightning_cosmos.modules import DiffusionModule, load_module
from lightning_cosmos.networks import CosmosDiT
from tests.commands import options

class MyLoss(EDM):
    pass

class MyNet(CosmosDiT):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain = torch.nn.Parameter(torch.tensor([gain]))

    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) * self.gain

class MyModule(DiffusionModule):
    def __init__(self, weight=1.0, **kwargs):
        super().__init__(**kwargs)
        self.weight = weight

own = {"model": MyModule, "model.weight": 0.5, "model.objective": MyLoss, "model.net": MyNet, "model.net.gain": 2.0}
trainer, model, data = build("quickstart", options(sys.argv[1], own))
trainer.fit(model, datamodule=data)
again = load_module(sys.argv[1], ema=False)
assert (type(again), again.weight, type(again.objective)) == (MyModule, 0.5, MyLoss) and 1.9 < again.net.gain != 2
assert torch.equal(again.generate("a", steps=2), model.generate("a", steps=2))
"""


def test_classes_without_a_file_reopen_where_they_are_defined_and_export_anywhere(tmp_path, capsys):
    run_python("-c", NOTEBOOK, tmp_path)
    assert main(["sample", str(tmp_path), f"--out={tmp_path}/a.gif"]) == 2
    assert "needs the class __main__.MyModule" in capsys.readouterr().err
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    assert "will not use gain" in capsys.readouterr().err
    exported = load_file(tmp_path / "out/diffusion_pytorch_model.safetensors")
    assert_close({f"net.{k}": v for k, v in exported.items()}, dict(load_checkpoint(tmp_path)["ema_state_dict"]))


def test_checkpoints_name_classes_as_the_manual_does(tmp_path):
    trainer, model, data = build("quickstart", options(tmp_path, {"model.lora.rank": 2}))
    trainer.fit(model, datamodule=data)
    stored = load_checkpoint(tmp_path)
    paths = [part["class_path"] for part in stored["hyper_parameters"].values() if isinstance(part, dict)]
    assert len(paths) == 8 and {path.count(".") for path in [*paths, stored["cosmos_module_class"]]} == {2}


def test_a_field_added_to_an_encoder_leaves_caches_valid_until_it_is_used():
    added = [("lower", bool, field(default=True, metadata={"added": True}))]
    later = make_dataclass("HashTextEncoder", added, bases=(HashTextEncoder,), kw_only=True)
    assert later().fingerprint() == HashTextEncoder().fingerprint() != later(lower=False).fingerprint()


def test_build_takes_a_class_wherever_a_class_path_goes(tmp_path):
    given = {"model.net.class_path": SameDiT, "model.objective": {"class_path": Huber, "init_args": {"delta": 2}}}
    model = build("quickstart", options(tmp_path) | given).model
    assert (type(model.net), model.objective.threshold) == (SameDiT, 2)


class ChainDiT(CosmosDiT):
    """Two layers side by side, of which the first feeds the second."""

    def __init__(self, zeroed=False, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = nn.Linear(1, 5), nn.Linear(5, self.config["text_embed_dim"])
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        if zeroed:
            nn.init.zeros_(self.second.weight), nn.init.zeros_(self.second.bias)

    def forward(self, x, timestep, text, *, pose, **masks):
        return super().forward(x, timestep, text + self.scale * self.second(self.first(pose).tanh())[:, None], **masks)


def test_a_chain_of_loose_layers_is_refused_since_zeroing_both_would_stop_it_learning(base):
    with pytest.raises(InputError, match=r"first may feed second.*nn\.Sequential"):
        ChainDiT.from_pretrained(base)


def test_under_lora_a_loaded_subclass_trains_its_new_layers_but_not_what_it_froze(base, tmp_path):
    net = ChainDiT(zeroed=True, **ARCHITECTURE)
    net.load_released(base)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    train(DiffusionModule(net=net, lora=LoRA(rank=2), extra_inputs=["pose"], optimizer=SGD), tmp_path)
    changed = {name for name, tensor in before.items() if not torch.equal(tensor, net.state_dict()[name])}
    assert changed == {"first.weight", "first.bias", "second.weight", "second.bias"}


def test_a_field_that_is_changed_after_construction_is_recorded_as_it_is(base, tmp_path):
    module = DiffusionModule(pretrained=base, objective=EDM(p_std=0.5))
    module.objective.p_std = 0.9
    train(module, tmp_path)
    assert load_module(tmp_path).objective.p_std == 0.9


def test_a_network_that_has_lost_a_block_is_not_exported_as_a_whole_one(tmp_path):
    net = CosmosDiT(**ARCHITECTURE)
    del net.transformer_blocks[1]
    train(DiffusionModule(net=net), tmp_path)
    with pytest.raises(InputError, match=r"transformer_blocks\.1\..* is missing"):
        export_run(tmp_path, tmp_path / "out")


class WithAnything(DiffusionModule):
    def __init__(self, value=None, array=np.ones(2), **kwargs):  # noqa: B008
        super().__init__(**kwargs)
        self.value = value


@pytest.mark.parametrize("key", [np.int64(1), enum.Enum("Kind", "A").A], ids=["numpy", "enum"])
def test_an_argument_with_unusual_keys_costs_no_resume(base, tmp_path, key):
    for steps in (1, 3):
        module = train(WithAnything({key: 1.0}, pretrained=base), tmp_path, steps)
    assert module.global_step == 3 and load_checkpoint(tmp_path)["cosmos_undescribed"] == ["value"]


class WithText(DiffusionModule):
    def __init__(self, typed: str = "", loose=None, **kwargs):
        super().__init__(**kwargs)
        self.typed = typed


def test_text_that_looks_like_a_number_stays_text_or_is_warned_about(base, tmp_path, capsys):
    train(WithText("007", "007", pretrained=base), tmp_path)
    assert load_module(tmp_path).typed == "007"
    assert re.findall(r"(\w+) was '007' and is read as 7", capsys.readouterr().err) == ["loose"]


class WithSecrets(DiffusionModule):
    def __init__(self, hf_token=None, private=None, **kwargs):
        super().__init__(**kwargs)
        if private:
            self.save_hyperparameters(ignore="private")


@pytest.mark.parametrize("argument", ["hf_token", "private"])
def test_secrets_and_ignored_arguments_stay_out_of_checkpoints(base, tmp_path, argument):
    train(WithSecrets(**{argument: "open-sesame"}, pretrained=base), tmp_path)
    assert b"open-sesame" not in Path(find_checkpoint(tmp_path)).read_bytes()


class Mixed(EDM):
    def __init__(self, *weights):
        super().__init__()


def test_positional_arguments_without_names_are_not_dropped_in_silence(base, tmp_path):
    train(DiffusionModule(pretrained=base, objective=Mixed(1.0, 2.0)), tmp_path)
    with pytest.raises(InputError, match="could not record its `objective`"):
        load_module(tmp_path)


class ByName(DiffusionModule):
    def __init__(self, objective: str = "flow", **kwargs):
        super().__init__(objective=EDM() if objective == "edm" else None, **kwargs)


def test_an_argument_may_share_its_name_with_the_part_that_it_chooses(base, tmp_path):
    train(ByName("edm", pretrained=base), tmp_path)
    assert type(load_module(tmp_path).objective) is EDM
