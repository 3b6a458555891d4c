"""What a run starts from, and what it trains, comes back as it was: from checkpoints and from every export."""

import functools
import shutil

import peft
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.testing import assert_close

from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, export_run, load_module
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.networks.predict import releases
from lightning_cosmos.parallel import FSDP2Strategy
from tests.commands import on_ranks
from tests.tiny_models import call_diffusers, inputs, transformer, without_torchvision, write_native
from tests.toy import Batches, make_trainer

SGD = functools.partial(torch.optim.SGD, lr=0.1)
ALSO_TRAINED = ["net.proj_out.weight", "net.transformer_blocks.0.attn1.to_q.weight", "net.time_embed.norm.weight"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    transformer().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return str(folder)


@torch.no_grad()
def output(net):
    return net(**inputs()) if isinstance(net, CosmosDiT) else call_diffusers(without_torchvision(net), **inputs())


def assert_same_output(actual, expected):
    assert_close(output(actual), output(expected), rtol=1e-4, atol=1e-4)


def train(module, run, *callbacks, steps=2, start=None, **options):
    batch = {"video": inputs()["x_BCTHW"], "t5_text_embeddings": inputs()["text_BLE"], "sample_seed": [1, 2]}
    trainer = make_trainer(*callbacks, Checkpointer(), max_steps=steps, default_root_dir=run, **options)
    trainer.fit(module, Batches([batch] * 9), ckpt_path=start or find_checkpoint(run))
    return module


def adapted(source, alpha=8, rank=2, also=(), **options):
    torch.manual_seed(0)
    module = DiffusionModule(pretrained=source, lora=LoRA(rank=rank, alpha=alpha), **{"optimizer": SGD, **options})
    for name in also:
        module.get_parameter(name).requires_grad_()
    return module


def started(module):
    module.configure_model()
    return module


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """A run that trains some of the base's weights beside its adapters, and its network."""
    net = train(adapted(base, also=ALSO_TRAINED), run := tmp_path_factory.mktemp("tuned")).net
    for name in ALSO_TRAINED:
        assert not torch.equal(net.state_dict(prefix="net.")[name], transformer().state_dict(prefix="net.")[name])
    return run, net


def test_weights_trained_beside_adapters_resume_and_reopen(base, tuned, tmp_path):
    run, net = tuned
    resumed = [train(adapted(base, also=ALSO_TRAINED), tmp_path, steps=steps) for steps in (1, 2)][-1]
    for module in (resumed, load_module(run), DiffusionModule.load_from_checkpoint(find_checkpoint(run))):
        assert_close(module.net.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_they_are_in_every_export(tuned, tmp_path, capsys):
    run, net = tuned
    assert_same_output(CosmosTransformer3DModel.from_pretrained(export_run(run, tmp_path / "folder")), net)
    assert_same_output(CosmosDiT.from_pretrained(export_run(run, tmp_path / "model.pt")), net)
    assert "Warning" not in capsys.readouterr().err
    file, model = export_run(run, tmp_path / "lora.safetensors"), transformer()
    extra = load_file(f"{file}.extra.safetensors")
    assert extra.keys() == set(ALSO_TRAINED) and f"They are in {file}.extra.safetensors" in capsys.readouterr().err
    model.load_state_dict({name.removeprefix("net."): tensor for name, tensor in extra.items()}, strict=False)
    model.load_lora_adapter(file)
    assert_same_output(model, net)


class FreezeAgain(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.net.proj_out.requires_grad_(False)


@pytest.mark.parametrize("optimizer", [SGD, torch.optim.AdamW], ids=["stateless", "adam"])
def test_a_weight_that_is_frozen_again_before_the_first_save_is_kept(base, tmp_path, optimizer):
    module = train(adapted(base, also=["net.proj_out.weight"], optimizer=optimizer), tmp_path, FreezeAgain())
    assert not torch.equal(module.net.proj_out.weight, transformer().proj_out.weight)
    assert_close(load_module(tmp_path).state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("export", [None, "lora.safetensors", "folder"])
@pytest.mark.parametrize("alpha", [8, 0.5, None])
def test_a_branch_starts_at_the_same_outputs_whatever_its_alpha(base, tuned, tmp_path, export, alpha):
    run, net = tuned
    if export:
        export_run(run, tmp_path / export, format="lora")
    start = tmp_path / export if export else run
    assert_same_output(started(adapted(base, alpha, init_from=str(start))).net, net)


@pytest.mark.parametrize("from_export", [False, True])
def test_a_branch_keeps_the_weights_that_it_takes_over_and_does_not_train(base, tuned, tmp_path, from_export):
    start = export_run(tuned[0], tmp_path / "lora.safetensors") if from_export else str(tuned[0])
    branch = train(adapted(base, 1, init_from=start), tmp_path / "branch")
    assert_close(load_module(tmp_path / "branch").state_dict(), branch.state_dict(), rtol=0, atol=0)
    assert_same_output(CosmosDiT.from_pretrained(export_run(tmp_path / "branch", tmp_path / "out")), branch.net)


def branch_under_fsdp(base, folder, *starts):
    for number, start in enumerate(starts):
        module = adapted(base, 1, also=ALSO_TRAINED[:1], init_from=start)
        train(module, f"{folder}/{number}", devices=2, strategy=FSDP2Strategy())


@pytest.mark.slow
def test_a_branch_trains_alike_under_fsdp(base, tuned, tmp_path):
    on_ranks(2, branch_under_fsdp, base, tmp_path, tuned[0], export_run(tuned[0], tmp_path / "lora.safetensors"))
    alone = train(adapted(base, 1, also=ALSO_TRAINED[:1], init_from=str(tuned[0])), tmp_path / "alone")
    for run in ("0", "1"):
        assert_close(load_module(tmp_path / run).state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_continuation_with_other_adapters_is_refused(base, tuned, tmp_path):
    for changes, message in [
        ({"alpha": 128}, "trained with lora.alpha 8, and it is now 128.*effect by 16.*--model.init_from"),
        ({"rank": 4}, "have rank 2, and lora.rank is 4"),
    ]:
        with pytest.raises(InputError, match=message):
            train(adapted(base, also=ALSO_TRAINED, **changes), tmp_path, steps=3, start=find_checkpoint(tuned[0]))


def test_a_lora_file_of_a_run_without_a_base_says_what_it_lacks(base, tmp_path, capsys):
    module = DiffusionModule(net=CosmosDiT.from_pretrained(base), lora=LoRA(rank=2), optimizer=SGD)
    module.net.proj_out.requires_grad_()
    train(module, tmp_path)
    file = export_run(tmp_path, tmp_path / "lora.safetensors")
    assert "leaves out the frozen weights" in capsys.readouterr().err
    assert_close(load_file(f"{file}.extra.safetensors"), {"net.proj_out.weight": module.net.proj_out.weight})


def test_an_export_in_the_wrong_place_is_told_the_right_one(base, tuned, tmp_path):
    run, other = tuned[0], str(tmp_path / "other")
    transformer(1).save_pretrained(other)
    file, alone = export_run(run, tmp_path / "lora.safetensors"), str(tmp_path / "alone.safetensors")
    shutil.copy(file, alone)
    (tmp_path / "pointer.ckpt").write_text("version https://git-lfs.github.com/spec/v1\n")
    few = LoRA(rank=2, targets=["to_q"])
    for make, message in [
        (lambda: adapted(base, rank=1, init_from=file), "set --model.lora.rank 2"),
        (lambda: DiffusionModule(pretrained=base, lora=few, init_from=file), "lora.targets"),
        (lambda: adapted(other, init_from=file), f"Set --model.pretrained to their base, {base}"),
        (lambda: adapted(base, init_from=alone), "needs .*alone.safetensors.extra.safetensors"),
        (lambda: adapted(base, init_from=other), "Give it in --model.pretrained"),
        (lambda: adapted(base, init_from=export_run(run, tmp_path / "a.pt")), "go in --model.pretrained"),
        (lambda: adapted(base, init_from=str(tmp_path / "pointer.ckpt")), "Git LFS pointer"),
        (lambda: adapted(file), "only LoRA adapters.*--model.init_from"),
        (lambda: adapted(find_checkpoint(run)), "is a training checkpoint"),
        (lambda: export_run(run, base, overwrite=True), "is the base that this run's checkpoints need"),
    ]:
        with pytest.raises(InputError, match=message):
            started(make())


def test_a_run_on_a_file_with_peft_adapters_reopens_and_exports(tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    model = peft.get_peft_model(transformer(rope_scale=(1, 2, 2)), config)
    file = write_native(tmp_path / "model.pt", model.base_model.model)
    options = {"pretrained_rope_scale": (1, 2, 2), "pretrained_lora_alpha": 6}
    assert_same_output(started(adapted(file, **options)).net, model.merge_and_unload())
    net = train(adapted(file, **options), tmp_path).net
    assert_same_output(load_module(tmp_path).net, net)
    assert_same_output(CosmosTransformer3DModel.from_pretrained(export_run(tmp_path, tmp_path / "out")), net)


@pytest.mark.parametrize("lora", [None, LoRA(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_run_keeps_the_rope_scale_that_it_trained_with(tmp_path, monkeypatch, capsys, lora, is_released):
    """Whether its file tells none, or is known for a model that has another."""
    file = write_native(tmp_path / "model.pt", transformer())

    def module(**options):
        torch.manual_seed(0)
        return DiffusionModule(pretrained=file, lora=lora, optimizer=SGD, **options)

    with pytest.raises(InputError, match="does not record rope_scale"):
        train(module(), tmp_path / "unknown")
    unbroken = train(module(pretrained_rope_scale=(1, 3, 3)), tmp_path / "unbroken")
    train(module(pretrained_rope_scale=(1, 3, 3)), tmp_path / "run", steps=1)
    if is_released:
        tiny = releases.ANIMA._replace(name="Tiny", family="Video2World", width=32, rope_scale=(1.0, 4.0, 4.0))
        monkeypatch.setattr(releases, "RELEASES", [tiny])
    for later in (train(module(), tmp_path / "run"), started(module(init_from=str(tmp_path / "run")))):
        assert torch.equal(output(later.net), output(unbroken.net))
    assert ("trained with rope_scale (1, 3, 3), which it keeps" in capsys.readouterr().err) == is_released
    assert CosmosDiT.from_pretrained(export_run(tmp_path / "run", tmp_path / "out")).config["rope_scale"] == (1, 3, 3)
