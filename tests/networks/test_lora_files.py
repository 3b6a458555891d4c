"""LoRA files in and out, against what diffusers and peft write and compute, and against W + scale · B A."""

import re

import diffusers
import peft
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_anima_lora_to_diffusers
from diffusers.loaders.lora_pipeline import AnimaLoraLoaderMixin
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, export_run, load_module
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.parallel import FSDP2Strategy
from tests.commands import on_ranks
from tests.modules.test_start_weights import SGD, adapted, assert_same_output, output, started, train
from tests.post_training import cosmos, refusal
from tests.tiny_models import native_state, transformer, write_native

FORMATS = ["lora", "comfyui", "kohya"]
IN_FULL = ["proj_out", "transformer_blocks.1.ff"]
QUERY = "diffusion_model.blocks.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    transformer().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return str(folder)


def with_layers_in_full(base, layers=IN_FULL, **options):
    torch.manual_seed(0)
    return DiffusionModule(pretrained=base, lora=LoRA(rank=2, alpha=8, also_train=layers), optimizer=SGD, **options)


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    """By what trains beside the adapters: each run's folder and its network."""
    kinds = {"nothing": None, "matrices": IN_FULL, "gains": ["proj_out", "norm_q"]}
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in kinds}
    found = {kind: (run, train(with_layers_in_full(base, kinds[kind]), run).net) for kind, run in folders.items()}
    assert all((output(net) - output(transformer())).abs().max() > 0.05 for _, net in found.values())
    return found


def merged(base, files):
    return DiffusionModule(pretrained=base).merge_lora(files).net


def foreign(file, style, seed=0, rank=3, alpha=None, layers=r"^blocks\..*(proj|layer\d|modulation_\w+\.\d)\.weight"):
    """A file as diffusion-pipe (comfyui) or kohya's scripts write it, and what it adds to each weight."""
    model, generator, tensors, changes = transformer(), torch.Generator().manual_seed(seed), {}, {}
    for (name, weight), native in zip(model.state_dict().items(), native_state(model, ""), strict=False):
        if re.search(layers, native):
            down = (0.2 * torch.randn(rank, weight.shape[1], generator=generator)).bfloat16()
            up = (0.2 * torch.randn(len(weight), rank, generator=generator)).bfloat16()
            layer = native.removesuffix(".weight")
            if style == "kohya":
                stem = "lora_unet_" + layer.replace(".", "_")
                tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
            else:
                stem = f"diffusion_model.{layer}"
                tensors |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
            tensors |= {} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)}
            changes[name] = up.double() @ down.double() * (1 if alpha is None else alpha / rank)
    save_file(tensors, file)
    return str(file), changes


def changed(*weighted):
    model = transformer()
    for changes, strength in weighted:
        for name, change in changes.items():
            model.get_parameter(name).data += strength * change
    return model


@pytest.mark.parametrize("kind", ["nothing", "matrices", "gains"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_round_trips(base, runs, tmp_path, format, kind):
    run, net = runs[kind]
    file = export_run(run, tmp_path, format=format)
    for reopened in (merged(base, file), merged(base, tmp_path), started(adapted(base, init_from=file)).net):
        assert_close(output(reopened), output(net), rtol=0, atol=2e-5)
    for other in FORMATS:
        again = export_run(base, tmp_path / "again" / other, format=other, lora=file)
        assert_close(output(merged(base, again)), output(net), rtol=0, atol=2e-5)
        if other == format and kind == "nothing":
            assert_close(load_file(again), load_file(file), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nothing", "matrices"])
def test_diffusers_converter_reads_our_comfyui_file_to_the_same_outputs(runs, tmp_path, kind):
    run, net = runs[kind]
    cosmos("export", run, file := tmp_path / "a.safetensors", "--format=comfyui")
    assert all(
        re.fullmatch(r"diffusion_model\.(blocks|final_layer)\..*\.lora_[AB]\.weight", k) for k in load_file(file)
    )
    converted = transformer()
    converted.load_lora_adapter(_convert_non_diffusers_anima_lora_to_diffusers(load_file(file)))
    pipeline = diffusers.AnimaModularPipeline()
    assert isinstance(pipeline, AnimaLoraLoaderMixin)
    pipeline.update_components(transformer=transformer())
    pipeline.load_lora_weights(str(file))
    for model in (converted, pipeline.transformer):
        assert_close(output(model), output(net), rtol=0, atol=2e-5)


def test_a_kohya_file_has_its_names_and_scale(runs, tmp_path):
    run, net = runs["nothing"]
    tensors, stem = load_file(export_run(run, tmp_path, format="kohya")), "lora_unet_blocks_1_cross_attn_output_proj"
    down, up, alpha = (tensors[f"{stem}.{part}"] for part in ("lora_down.weight", "lora_up.weight", "alpha"))
    layer = net.transformer_blocks[1].attn2.to_out[0]
    assert len(tensors) == 3 * 20 and alpha.shape == ()
    assert_close(alpha / len(down) * up @ down, 4 * layer.lora_B.weight @ layer.lora_A.weight)


@pytest.mark.parametrize(("style", "alpha"), [("comfyui", None), ("comfyui", 6.0), ("kohya", 1.0), ("kohya", 0.0)])
def test_another_trainers_file_is_merged_or_trained_on(base, tmp_path, style, alpha):
    file, changes = foreign(tmp_path / "a.safetensors", style, alpha=alpha)
    assert len(changes) == 2 * 16
    full = started(DiffusionModule(pretrained=base, init_from=file))
    for net in (merged(base, file), full.net, *(started(adapted(base, rank=r, init_from=file)).net for r in (3, 5))):
        assert_same_output(net, changed((changes, 1)))


def test_a_run_that_starts_from_one_trains_its_adapters_and_outlives_the_file(base, tmp_path):
    file, _ = foreign(tmp_path / "a.safetensors", "comfyui")
    unbroken = train(adapted(base, rank=5, init_from=file), tmp_path / "unbroken")
    layer, given = unbroken.net.transformer_blocks[0].attn1.to_q, load_file(file)[f"{QUERY}.lora_A.weight"].float()
    assert torch.equal(layer.weight, transformer().transformer_blocks[0].attn1.to_q.weight)
    assert 0 < (layer.lora_A.weight[:3] - given).abs().max() < 0.1 and layer.lora_B.weight[:, 3:].any()
    train(adapted(base, rank=5, init_from=file), tmp_path / "run", steps=1)
    train(adapted(base, rank=5, init_from=file), tmp_path / "run")
    (tmp_path / "a.safetensors").unlink()
    assert_close(load_module(tmp_path / "run").state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert_same_output(merged(base, export_run(tmp_path / "run", tmp_path / "out", format="comfyui")), unbroken.net)


def start_under_fsdp(base, file, run):
    module = DiffusionModule(pretrained=base, lora=LoRA(rank=5, also_train=IN_FULL), optimizer=SGD, init_from=file)
    module.net.init_seed = 0
    train(module, run, **({} if run.endswith("alone") else {"devices": 2, "strategy": FSDP2Strategy()}))


@pytest.mark.slow
def test_it_starts_and_trains_alike_under_fsdp(base, tmp_path):
    file, _ = foreign(tmp_path / "a.safetensors", "kohya", alpha=2.0)
    on_ranks(2, start_under_fsdp, base, file, tmp_path / "sharded")
    start_under_fsdp(base, file, str(tmp_path / "alone"))
    assert_close(*(load_module(tmp_path / run).state_dict() for run in ("sharded", "alone")), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("writer", ["peft", "transformer", "pipeline"])
def test_the_alpha_that_peft_or_diffusers_recorded_counts(base, tmp_path, writer, rslora):
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"attn2.to_q": 1}, "use_rslora": rslora}
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["to_q", "to_k"], init_lora_weights=False, **patterns)
    model = transformer()
    if writer == "peft":
        config.modules_to_save = ["proj_out"]
        wrapped = peft.get_peft_model(model, config)
        model.proj_out.modules_to_save.default.weight.data *= 2
        wrapped.save_pretrained(tmp_path)
    else:
        model.add_adapter(config)
        if writer == "transformer":
            model.save_lora_adapter(tmp_path)
        else:
            layers, save = (
                peft.get_peft_model_state_dict(model),
                diffusers.Cosmos2_5_PredictBasePipeline.save_lora_weights,
            )
            save(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    assert_same_output(merged(base, tmp_path), model)


@pytest.mark.parametrize("format", ["diffusers", "nvidia", *FORMATS])
def test_several_files_merge_at_their_strengths(base, tmp_path, format):
    first, wide = foreign(tmp_path / "a.safetensors", "comfyui")
    second, narrow = foreign(tmp_path / "b:2.safetensors", "kohya", seed=1, rank=2, alpha=1.0, layers=r"[qk]_proj")
    expected = output(changed((wide, 0.7), (narrow, -1.5)))
    assert_close(output(merged(base, {first: 0.7, second: -1.5})), expected, rtol=0, atol=1e-4)
    cosmos("export", base, tmp_path / "out", f"--format={format}", f"--lora={first}:0.7", f"--lora={second}:-1.5")
    if format == "diffusers":
        net = CosmosTransformer3DModel.from_pretrained(tmp_path / "out")
    elif format == "lora":  # its ranks differ from layer to layer
        (net := transformer()).load_lora_adapter(str(tmp_path / "out/pytorch_lora_weights.safetensors"))
    else:
        net = (
            merged(base, tmp_path / "out")
            if format in FORMATS
            else CosmosDiT.from_pretrained(tmp_path / "out/model.pt")
        )
    assert_close(output(net), expected, rtol=0, atol=1e-4)
    assert_same_output(CosmosDiT.from_pretrained(base), transformer())


def test_a_file_adds_to_a_runs_own_adapters(base, runs, tmp_path):
    (run, _), (file, changes) = runs["gains"], foreign(tmp_path / "a.safetensors", "comfyui")
    expected = CosmosDiT.from_pretrained(export_run(run, tmp_path / "alone"))
    for name, change in changes.items():
        expected.get_parameter(name).data += 0.5 * change
    assert_same_output(load_module(run).merge_lora(f"{file}:0.5").net, expected)
    assert_same_output(CosmosDiT.from_pretrained(export_run(run, tmp_path / "both", lora={file: 0.5})), expected)
    assert_same_output(merged(base, export_run(run, tmp_path / "one.safetensors", lora={file: 0.5})), expected)


def test_files_on_s3_come_with_their_extra_weights(base, runs, bucket):
    run, net = runs["gains"]
    file = export_run(run, f"{bucket}/a.safetensors")
    assert storage.exists(f"{file}.extra.safetensors")
    assert_same_output(merged(base, f"{file}:1"), net)


def test_chosen_layers_train_in_full_and_all_others_stay(runs):
    (run, net), before = runs["matrices"], transformer().state_dict()
    moved = {name for name, weight in before.items() if not torch.equal(net.get_parameter(name), weight)}
    assert moved == {"proj_out.weight", *(f"transformer_blocks.1.ff.net.{n}.weight" for n in ("0.proj", "2"))}
    stored = {name.removeprefix("net.") for name in load_checkpoint(run)["state_dict"]}
    assert {name for name in stored if ".lora_" not in name} == moved and len(stored) == 3 + 2 * 18
    with pytest.raises(InputError, match="also_train has head.*proj_out"):
        LoRA(also_train=["head"]).attach(CosmosDiT.from_pretrained(load_module(run).pretrained))


def test_what_is_not_applied_or_may_not_fit_is_said(base, runs, tmp_path, capsys):
    file, changes = foreign(tmp_path / "a.safetensors", "kohya")
    of_text = {f"lora_te_layers_0_mlp_up_proj.lora_{part}.weight": torch.ones(2, 2) for part in ("down", "up")}
    save_file(load_file(file) | of_text, tmp_path / "b.safetensors")
    assert_same_output(merged(base, tmp_path / "b.safetensors"), changed((changes, 1)))
    assert "also adapts the text encoder" in capsys.readouterr().err
    ours = export_run(runs["gains"][0], tmp_path / "ours", format="comfyui")
    assert "diffusers refuses the file" in capsys.readouterr().err
    merged(base, ours)
    assert not capsys.readouterr().err
    transformer(1).save_pretrained(tmp_path / "other")
    merged(str(tmp_path / "other"), ours)
    assert "was trained on other weights" in capsys.readouterr().err


A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
PAIR = {A: torch.ones(2, 32), B: torch.ones(32, 2)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({A: PAIR[A]}, "lacks a tensor"),
        (PAIR | {B: torch.ones(32, 3)}, "do not fit each other"),
        (PAIR | {B: torch.ones(64, 2)}, "is (64, 32) in a.safetensors, and (32, 32) here"),
        (PAIR | {B: torch.full((32, 2), torch.nan)}, "NaN or infinity"),
        ({k.replace("blocks.0", "blocks.7"): v for k, v in PAIR.items()}, "blocks.7.self_attn.q_proj, which this"),
        (PAIR | {f"{QUERY}.dora_scale": torch.ones(32)}, "DoRA"),
        ({f"{QUERY}.lokr_w1": torch.ones(2, 2)}, "LoKr"),
        (PAIR | {"lora_unet_blocks_0_self_attn_q_proj.alpha": torch.ones(())}, "has both"),
        (PAIR | {f"{QUERY}.gate": torch.ones(())}, "no part of a LoRA adapter"),
        ({"lora_te_a.lora_up.weight": PAIR[A]}, "only the text encoder"),
        ({}, "holds no LoRA adapters"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(base, tmp_path, monkeypatch, capsys, tensors, message):
    monkeypatch.chdir(tmp_path)
    save_file(tensors, "a.safetensors")
    assert message in refusal(capsys, "export", base, "out", "--lora=a.safetensors")
    assert not (tmp_path / "out").exists()


def test_a_thing_in_the_wrong_place_is_told_the_right_one(base, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    foreign("a.safetensors", "kohya")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-9])
    write_native("model.pt", transformer())
    for arguments, message in [
        (["a.safetensors", "out"], "and this in --lora"),
        ([base, "out", "--lora=a.safetensors:0,5"], "strength of a.safetensors is '0,5'"),
        ([base, "out", "--lora=a.safetensors:nan"], "finite"),
        ([base, "out", "--lora=typo.safetensors"], "does not exist"),
        ([base, "out", "--lora=cut.safetensors"], "Cannot read the weights"),
        ([base, "out", f"--lora={runs['nothing'][0]}"], "`cosmos export` writes a run's"),
        ([base, "out", f"--lora={base}"], "If it is a model's weights"),
        ([base, "out.safetensors"], "This model has no adapters"),
        ([base, base, "--lora=a.safetensors", "--overwrite"], "the model that is being exported"),
        ([base, "a.safetensors", "--lora=a.safetensors", "--overwrite"], "one of the LoRA files"),
        (["model.pt", "out"], "does not record rope_scale"),
    ]:
        assert message in refusal(capsys, "export", *arguments)
