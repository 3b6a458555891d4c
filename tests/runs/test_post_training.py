"""A diffusers folder and footage in; checkpoints, exports, samples and validation rows out."""

import json
import pickle
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers import CosmosTransformer3DModel
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find_checkpoint, load_checkpoint
from lightning_cosmos.loggers import load_metrics
from lightning_cosmos.modules import DiffusionModule, export_run, load_module
from lightning_cosmos.networks import CosmosDiT, LoRA
from tests import commands, tiny_models
from tests.post_training import cosmos, fit, flags, losses, refusal, write_footage
from tests.released.test_surface import CORRECTED, RELEASED
from tests.tiny_models import call_diffusers, without_torchvision, write_pipeline

CONFIGS = {"lora": "predict2_2b_lora", "full": "predict2_2b_full"}
LORA = {"lora.rank": 4, "lora.alpha": 8.0}


class World:
    def __init__(self, folder):
        self.base, self.root = write_pipeline(folder / "base", sharded=True), write_footage(folder / "footage")
        self.cache = folder / "cache"
        cosmos("prepare", *self.flags("lora"))
        self.runs = {kind: fit(folder / kind, self.flags(kind)) for kind in CONFIGS}

    def flags(self, kind, *more):
        model = LORA if kind == "lora" else {}
        return [*flags(self.base, self.root, CONFIGS[kind], model=model, data={"cache": self.cache}), *more]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@torch.no_grad()
def output(net, text_width=tiny_models.TEXT_WIDTH):
    inputs = tiny_models.inputs(text_width)
    return net(**inputs) if isinstance(net, CosmosDiT) else call_diffusers(without_torchvision(net), **inputs)


def assert_same_output(actual, expected):
    assert_close(output(actual), output(expected), atol=1e-4, rtol=0)


def trained(run, kind, ema=True):
    """Our network with a run's weights, put together without the code that export uses."""
    net, checkpoint = CosmosDiT(**tiny_models.ARCHITECTURE), load_checkpoint(run)
    net.load_state_dict(tiny_models.transformer().state_dict())
    if kind == "lora":
        LoRA(rank=4, alpha=8.0).attach(net)
    weights = {k.removeprefix("net."): v for k, v in checkpoint["ema_state_dict" if ema else "state_dict"].items()}
    assert not net.load_state_dict(weights, strict=kind == "full").unexpected_keys
    assert (output(net) - output(tiny_models.transformer())).abs().max() > 0.1
    return net


@pytest.mark.parametrize("kind", CONFIGS)
def test_diffusers_loads_the_export(world, tmp_path, kind):
    nets = {ema: trained(world.runs[kind], kind, ema) for ema in (True, False)}
    assert (output(nets[True]) - output(nets[False])).abs().max() > 0.01
    for ema, options in ((True, []), (False, ["--no-ema", "--overwrite"])):
        cosmos("export", world.runs[kind], tmp_path, *options)
        assert_same_output(CosmosTransformer3DModel.from_pretrained(tmp_path), nets[ema])


@pytest.mark.parametrize("kind", CONFIGS)
def test_nvidia_layout(world, tmp_path, kind):
    file, net = tmp_path / "model.pt", trained(world.runs[kind], kind)
    cosmos("export", world.runs[kind], file)
    expected = tiny_models.native_state(tiny_models.transformer())
    assert torch.load(file, weights_only=True).keys() == {k for k in expected if "weight" in k or "pos_emb" in k}
    config = str(world.base / "transformer")
    assert_same_output(CosmosTransformer3DModel.from_single_file(str(file), config=config, local_files_only=True), net)
    assert CosmosDiT.from_pretrained(file).config == net.config


def test_diffusers_loads_the_lora_file(world, tmp_path):
    cosmos("export", world.runs["lora"], tmp_path, "--format=lora")
    model = tiny_models.transformer()
    scheduler = diffusers.UniPCMultistepScheduler()
    pipeline = diffusers.Cosmos2_5_PredictBasePipeline(
        None, None, model, tiny_models.vae(), scheduler, torch.nn.Module()
    )
    pipeline.load_lora_weights(str(tmp_path))
    alone = tiny_models.transformer()
    alone.load_lora_adapter(str(tmp_path / "pytorch_lora_weights.safetensors"))
    for loaded in (model, alone):
        assert_same_output(loaded, trained(world.runs["lora"], "lora"))


def test_export_from_and_to_s3(world, bucket):
    storage.copy(find_checkpoint(world.runs["lora"]), f"{bucket}/run/checkpoints/iter_000000004.ckpt")
    for name in ("out", "out.pt"):
        cosmos("export", f"{bucket}/run", f"{bucket}/{name}")
        assert_same_output(CosmosDiT.from_pretrained(f"{bucket}/{name}"), trained(world.runs["lora"], "lora"))


def test_export_precision_and_refusals(world, tmp_path, capsys):
    run, out = world.runs["full"], tmp_path / "half.pt"
    cosmos("export", run, out, "--dtype=bfloat16")
    assert {tensor.dtype for name, tensor in torch.load(out).items() if name.endswith(".weight")} == {torch.bfloat16}
    assert "--overwrite" in refusal(capsys, "export", run, out)
    assert "has no adapters" in refusal(capsys, "export", run, tmp_path / "a.safetensors")
    assert "no checkpoint" in refusal(capsys, "export", tmp_path / "typo", tmp_path / "out")


def test_export_from_python(world, tmp_path):
    file = export_run(world.runs["lora"], tmp_path, format="nvidia", pretrained=world.base)
    assert file == str(tmp_path / "model.pt")
    assert_same_output(CosmosDiT.from_pretrained(file), trained(world.runs["lora"], "lora"))
    for wrong, hint in (({"format": "onnx"}, "use diffusers, lora, nvidia"), ({"dtype": "int8"}, "use 'float32'")):
        with pytest.raises(ValueError, match=hint):
            export_run(world.runs["lora"], tmp_path, **wrong)


def test_checkpoints_hold_only_what_trains_and_open_in_plain_lightning(world):
    files = {kind: find_checkpoint(run) for kind, run in world.runs.items()}
    lora, full = (torch.load(files[kind], weights_only=True) for kind in ("lora", "full"))
    assert full["state_dict"].keys() == {f"net.{name}" for name in tiny_models.transformer().state_dict()}
    assert lora["state_dict"].keys() == lora["ema_state_dict"].keys()
    assert len(lora["state_dict"]) == 2 * 10 * 2 and all(".lora_" in name for name in lora["state_dict"])
    assert lora["cosmos_lora_base"]["source"] == str(world.base)
    for kind, file in files.items():
        module = DiffusionModule.load_from_checkpoint(file, weights_only=True)
        assert_same_output(module.net, trained(file, kind, ema=False))


def test_lora_resumes_exactly_on_its_own_base_wherever_that_is(world, tmp_path, capsys):
    moved, other = shutil.copytree(world.base, tmp_path / "moved"), write_pipeline(tmp_path / "other", seed=1)
    encoders = [f"--model.{name}.source={world.base}" for name in ("tokenizer", "text_encoder")]
    run = fit(tmp_path / "run", world.flags("lora", "--trainer.max_steps=2"))
    on_other = world.flags("lora", f"--model.pretrained={other}", *encoders, f"--trainer.default_root_dir={run}")
    message = f"only LoRA adapters for {world.base}, and the model has other weights"
    assert message in refusal(capsys, "fit", *on_other)
    assert message in refusal(capsys, "export", run, tmp_path / "out", f"--pretrained={other}")
    fit(run, world.flags("lora", f"--model.pretrained={moved}", *encoders))
    assert_close(load_checkpoint(run)["state_dict"], load_checkpoint(world.runs["lora"])["state_dict"], atol=0, rtol=0)

    moved.rename(tmp_path / "again")
    assert "--pretrained PATH" in refusal(capsys, "export", run, tmp_path / "out")
    assert_same_output(load_module(run, pretrained=str(tmp_path / "again")).net, trained(run, "lora"))


def test_a_run_from_before_the_configs_were_corrected_resumes_with_its_own_values(world, tmp_path, capsys):
    released = RELEASED["configs"]["predict2_2b_lora"]
    earlier = [
        f"--{key.replace('init_args.', '')}={json.dumps(released[key])}" for key in CORRECTED["predict2_2b_lora"]
    ]
    options = [each for each in flags(world.base, world.root, model=LORA) if not each.startswith("--data.fps")]
    unbroken, run = fit(tmp_path / "unbroken", [*options, *earlier]), tmp_path / "run"
    fit(run, [*options, *earlier, "--trainer.max_steps=2"])
    assert "keeps them" not in capsys.readouterr().out
    fit(run, options)
    assert "keeps them" in capsys.readouterr().out
    assert commands.column(run, "train/loss") == commands.column(unbroken, "train/loss")
    assert commands.column(run, "train/loss") != commands.column(world.runs["lora"], "train/loss")
    fit(run, [*options, "--model.objective.sigma_max=80", "--trainer.max_steps=5"])
    assert (load_module(run).objective.sigma_max, load_module(run).objective.p_std) == (80, 1.2)


def test_encoders_follow_a_moved_base(world, tmp_path):
    copy = str(shutil.copytree(world.base, tmp_path / "copy"))
    for run in world.runs.values():
        module = load_module(run, pretrained=copy)
        assert module.tokenizer.source == module.text_encoder.source == copy


def test_training_from_an_nvidia_file_equals_that_from_the_folder(world, tmp_path):
    file = tiny_models.write_native(tmp_path / "model.pt", tiny_models.transformer(), tiny_models.transformer(1))
    options = [f"--model.{name}.source={world.base}" for name in ("tokenizer", "text_encoder")]
    options += [f"--model.pretrained={file}", "--model.pretrained_ema=false", "--model.pretrained_rope_scale=[1,3,3]"]
    run = fit(tmp_path / "run", world.flags("lora", *options))
    assert torch.equal(losses(run), losses(world.runs["lora"]))
    assert_same_output(load_module(run).net, trained(run, "lora"))


def test_shipped_precision_trains(world, tmp_path):
    run = fit(tmp_path, world.flags("lora", "--trainer.precision=bf16-mixed"))
    assert_close(losses(run), losses(world.runs["lora"]), rtol=0.03, atol=0)


@pytest.mark.parametrize("command", ["fit", "prepare"])
def test_a_size_that_does_not_fit_is_refused_with_the_nearest(world, tmp_path, capsys, command):
    options = flags(world.base, world.root, data={"num_frames": 8, "height": 40, "width": 144})
    options += [f"--trainer.default_root_dir={tmp_path}", *[f"--data.cache={tmp_path}"] * (command == "prepare")]
    expected = "num_frames 8 (nearest: 5 or 9), height 40 (nearest: 32 or 48), width 144 (nearest: 128)"
    assert expected in refusal(capsys, command, *options)


@pytest.mark.parametrize("kind", CONFIGS)
def test_validate_repeats_the_runs_figure_at_its_iteration(world, tmp_path, kind):
    run = shutil.copytree(world.runs[kind], tmp_path / "run")
    before = (run / "metrics.jsonl").read_bytes()
    cosmos("validate", run, f"--ckpt_path={run}/checkpoints/iter_000000002.ckpt")
    cosmos("validate", run)
    early, late = map(json.loads, (run / "metrics.eval.jsonl").read_text().splitlines())
    assert (early["global_step"], late["global_step"]) == (2, 4)
    assert early["val/loss"] != late["val/loss"] == [r for r in load_metrics(run) if "val/loss" in r][-1]["val/loss"]
    assert (run / "metrics.jsonl").read_bytes() == before


def test_validate_measures_the_base_before_any_training(world, tmp_path):
    for kind in CONFIGS:
        cosmos("validate", *world.flags(kind), f"--trainer.default_root_dir={tmp_path / kind}")
    lora, full = (json.loads((tmp_path / kind / "metrics.eval.jsonl").read_text()) for kind in CONFIGS)
    assert lora["global_step"] == 0
    assert lora["val/loss"] == pytest.approx(full["val/loss"]) and lora["val/loss"] > losses(world.runs["lora"])[-1]


@pytest.mark.parametrize("predict2_5", [False, True])
def test_precomputed_embeddings_need_no_text_encoder(tmp_path, capsys, predict2_5):
    base, root = write_pipeline(tmp_path / "base", predict2_5=predict2_5), write_footage(tmp_path / "footage")
    shutil.rmtree(base / "text_encoder", ignore_errors=True)
    shutil.rmtree(root / "images")
    (root / "t5_xxl").mkdir()
    width = tiny_models.WIDE_TEXT_WIDTH if predict2_5 else tiny_models.TEXT_WIDTH

    def write(name, text):
        file = root / f"t5_xxl/{name}.{'safetensors' if predict2_5 else 'pickle'}"
        save_file({"text": text.bfloat16()}, file) if predict2_5 else file.write_bytes(
            pickle.dumps([text.half().numpy()])
        )
        return file

    first, second = tiny_models.inputs(width)["text_BLE"]
    file, _ = write("long", first), write("short", second[:3])
    options = flags(base, root, "predict2_5_2b_lora" if predict2_5 else "predict2_2b_lora", trainer={"max_steps": 2})
    cached = [*options, f"--data.cache={tmp_path}/cache"]
    cosmos("prepare", *cached)
    run = fit(tmp_path / "cached", cached)
    assert torch.equal(losses(run), losses(fit(tmp_path / "direct", options)))
    cosmos("export", run, tmp_path / "out")
    exported = output(CosmosTransformer3DModel.from_pretrained(tmp_path / "out"), width)
    assert_close(exported, output(load_module(run).net, width), atol=1e-4, rtol=0)

    sample = ["sample", run, "--steps=2", f"--out={tmp_path}/a.png"]
    assert "holds no text_encoder" in refusal(capsys, *sample, "--prompt=a cat")
    cosmos(*sample, f"--embedding={file}")
    guided = np.asarray(Image.open(tmp_path / "a.png"))
    cosmos(*sample, f"--embedding={file}", f"--negative_embedding={file}")
    assert not np.array_equal(guided, np.asarray(Image.open(tmp_path / "a.png")))
    write("long", second)
    assert "stale for 1 of 2" in refusal(capsys, "fit", *cached, f"--trainer.default_root_dir={tmp_path}/stale")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "config"), [("lora", "fsdp"), ("full", "fsdp"), ("full", "predict2_14b_fsdp")])
def test_two_sharded_ranks_equal_one_process_and_export(world, tmp_path, kind, config):
    single = fit(tmp_path / "single", world.flags(kind, "--data.batch_size=2"))
    first, *rest = world.flags(kind, "--trainer.devices=2", f"--trainer.default_root_dir={tmp_path}/sharded")
    for steps in (2, 4):
        commands.cosmos(["fit", first, f"--config={config}", *rest, f"--trainer.max_steps={steps}"])
    assert (tmp_path / "sharded/checkpoints/iter_000000004").is_dir()
    expected = commands.column(single, "train/loss")
    assert len(expected) == 4 and commands.column(tmp_path / "sharded", "train/loss") == pytest.approx(
        expected, rel=1e-4
    )
    cosmos("export", tmp_path / "sharded", tmp_path / "out")
    assert_same_output(CosmosTransformer3DModel.from_pretrained(tmp_path / "out"), trained(tmp_path / "sharded", kind))
    assert_close(output(trained(tmp_path / "sharded", kind)), output(trained(single, kind)), atol=1e-3, rtol=0)
    cosmos("validate", tmp_path / "sharded")
    row = json.loads((tmp_path / "sharded/metrics.eval.jsonl").read_text())
    assert row["val/loss"] == pytest.approx(commands.column(single, "val/loss")[4], rel=1e-4)
