"""The shipped Cosmos 3 configs from a tiny diffusers folder to samples and exports, against diffusers' pipeline."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data import FolderDataModule
from lightning_cosmos.errors import InputError
from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.modules import export_run, load_module, released_module
from lightning_cosmos.networks import Cosmos3DiT, Cosmos3TextEncoder, Wan22Tokenizer
from lightning_cosmos.networks.cosmos3.files import is_of_the_text_tower
from lightning_cosmos.networks.cosmos3.folder import BaseFolder
from lightning_cosmos.networks.fast import working_weights
from lightning_cosmos.runs import sample_record, sample_run
from tests import tiny_cosmos3
from tests.media.clips import numbered, write_clip
from tests.post_training import cosmos, fit, flags, losses, refusal, write_footage

SMALL = {
    "trainer": {"accumulate_grad_batches": 1},
    "model": {
        "tokenizer.dtype": "float32",
        "text_encoder.dtype": "float32",
        "conditioning.text_dropout": 0.5,
        "val_noise_levels": 1,
    },
    "data": {"batch_size": 2},
}
SIZE = {"num_frames": 9, "height": 32, "width": 48}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    root = write_footage(tmp_path_factory.mktemp("footage"))
    (root / "metas/short.txt").unlink()
    caption = {"subjects": [{"description": "a café " * 20}], "lighting": {"conditions": "dim"}, "fps": 10}
    (root / "metas/short.json").write_text(json.dumps(caption, indent=2))
    return root


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    return tiny_cosmos3.write_pipeline(tmp_path_factory.mktemp("edge"), "edge", torch.bfloat16, system_prompt=True)


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    return tiny_cosmos3.write_pipeline(tmp_path_factory.mktemp("nano"), "nano")


def options(base, footage, config, **groups):
    return flags(base, footage, config, **{name: SMALL.get(name, {}) | groups.get(name, {}) for name in SMALL | groups})


@pytest.fixture(scope="module")
def full_run(edge, footage, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("full"), options(edge, footage, "cosmos3_edge"))


@pytest.fixture(scope="module")
def lora_run(nano, footage, tmp_path_factory):
    return fit(tmp_path_factory.mktemp("lora"), options(nano, footage, "cosmos3_nano_lora"))


def opened(folder):
    from diffusers import Cosmos3OmniPipeline

    pipe = Cosmos3OmniPipeline.from_pretrained(folder, torch_dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def their_pixels(pipe, prompt, steps=4, **arguments):
    """(3, T, H, W) from 0 to 255, at NVIDIA's guidance and shift, from the noise of our seed 0."""
    guidance, shift = (4.0, 3.0) if arguments["num_frames"] == 1 else (6.0, 10.0)
    pipe.scheduler.register_to_config(flow_shift=shift)
    arguments |= {"generator": torch.Generator().manual_seed(derive_seed("sample", 0, 0)), "output_type": "pt"}
    pixels = 255 * pipe(prompt, num_inference_steps=steps, guidance_scale=guidance, **arguments).video.transpose(0, 1)
    assert pixels.std() > 10
    return pixels


def assert_same_pixels(ours, theirs):
    assert_close(ours.float(), theirs, atol=0.6, rtol=0)  # ours are rounded


def stored(folder):
    return {name: t for file in sorted(folder.glob("transformer/*.safetensors")) for name, t in load_file(file).items()}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", ["edge", "nano"])
def test_sampling_matches_the_pipeline_from_prompt_to_pixels(kind, request):
    folder = request.getfixturevalue(kind)
    pipe, module = opened(folder), released_module(folder)
    start = torch.randint(256, (1, 3, 5, 32, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    cases = [
        ({}, {}),
        ({"num_frames": 1},) * 2,
        ({"fps": 10.0, "negative_prompt": "blur " * 20},) * 2,
        ({"given": start[:, :, :1]}, {"image": start[0, :, 0]}),
        ({"given": start}, {"video": start[0].transpose(0, 1) / 255}),
    ]
    for ours, theirs in cases:
        drawn = module.generate("a cat", steps=4, guidance=None, **SIZE | ours)[0]
        assert_same_pixels(drawn, their_pixels(pipe, "a cat", **SIZE | theirs))


def test_an_export_without_training_is_the_same_files(edge, tmp_path, bucket):
    (edge / ".cache").mkdir(exist_ok=True)
    assert contents(tmp_path / export_run(edge, tmp_path / "copy")) == contents(edge)
    export_run(edge / "transformer", f"{bucket}/model")
    assert contents(tmp_path / export_run(f"{bucket}/model", tmp_path / "back")) == contents(edge)
    assert ".cache" not in storage.list_names(tmp_path / "copy")


@pytest.mark.parametrize("run, base", [("full_run", "edge"), ("lora_run", "nano")])
def test_diffusers_gives_a_trained_runs_pixels_and_the_rest_is_untouched(run, base, request, tmp_path):
    run, base = request.getfixturevalue(run), request.getfixturevalue(base)
    cosmos("export", run, tmp_path)
    drawn = load_module(run).generate("a cat", steps=4, guidance=None, **SIZE)[0]
    assert_same_pixels(drawn, their_pixels(opened(tmp_path), "a cat", fps=10, **SIZE))  # the rate of its clips

    before, after = stored(base), stored(tmp_path)
    changed = {
        name for name in before if before[name].dtype != after[name].dtype or (before[name] != after[name]).any()
    }
    trained = set(Cosmos3DiT.from_pretrained(base, meta_init=True).state_dict())
    if "cosmos_lora_base" in load_checkpoint(run):
        trained = {name for name in trained if "add_" in name}
    assert before.keys() == after.keys() and changed == trained
    assert not any(is_of_the_text_tower(name[4:]) for name in load_checkpoint(run)["state_dict"])
    old, new = contents(base), contents(tmp_path)
    assert old.keys() == new.keys()
    assert {name for name in old if old[name] != new[name] and "safetensors" not in name} <= {"model_index.json"}
    index = json.loads(new["model.safetensors.index.json"])
    assert all(name in load_file(tmp_path / shard) for name, shard in index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in after.values())


def test_a_smaller_dtype_rounds_only_what_was_trained(lora_run, nano, tmp_path):
    export_run(lora_run, tmp_path, dtype="bfloat16")
    before, after = stored(nano), stored(tmp_path)
    trained = {name for name in before if "add_" in name}
    assert {after.pop(name).dtype for name in trained} == {torch.bfloat16}
    assert_close(after, {name: before[name] for name in before.keys() - trained}, atol=0, rtol=0)


def test_diffusers_loads_the_adapters_at_their_strength(lora_run, nano, tmp_path):
    transformer = opened(nano).transformer
    transformer.load_lora_adapter(export_run(lora_run, tmp_path / "adapters.safetensors"))
    export_run(lora_run, tmp_path / "merged")
    before, after = stored(nano), stored(tmp_path / "merged")
    for name in (name for name in before if "add_" in name):
        layer = transformer.get_submodule(name.removesuffix(".weight"))
        assert_close(layer.get_delta_weight(*layer.active_adapters), after[name] - before[name], atol=1e-6, rtol=0)
        assert (after[name] - before[name]).abs().max() > 1e-4


def test_the_sample_command_words_its_prompts_for_the_size_and_the_rate(lora_run, tmp_path):
    pipe = opened(export_run(lora_run, tmp_path / "model"))
    for name, arguments in {
        "clip": SIZE | {"fps": 12, "negative_prompt": "blur"},
        "picture": SIZE | {"num_frames": 1},
    }.items():
        typed = [f"--{key}={value}" for key, value in arguments.items()]
        cosmos("sample", lora_run, "--prompt=a cat", "--steps=4", f"--out={tmp_path / name}.png", *typed)
        strip = torch.from_numpy(read_frames(str(tmp_path / f"{name}.png"), [0], None)[0].copy()).permute(2, 0, 1)
        assert_same_pixels(strip, torch.cat(their_pixels(pipe, "a cat", **arguments).unbind(1), -1))


def test_a_cached_run_never_loads_the_tower_and_has_the_same_losses(
    nano, footage, lora_run, tmp_path, monkeypatch, caplog
):
    preview = {"every_n": 4, "on_start": False, "steps": 2}
    cached = options(nano, footage, "cosmos3_nano_lora", data={"cache": tmp_path / "cache"}, preview=preview)
    cached.remove("--preview=null")
    cosmos("prepare", *cached)
    monkeypatch.setattr(Cosmos3TextEncoder, "_load", lambda *_: pytest.fail("the text tower was loaded"))
    assert_close(losses(fit(tmp_path / "run", cached)), losses(lora_run), rtol=1e-5, atol=0)
    assert (tmp_path / "run/samples/iter_000000004.gif").exists() and "steers away from no text" not in caplog.text


@pytest.mark.slow
def test_a_cache_of_latents_alone_has_the_same_losses(nano, footage, lora_run, tmp_path, capsys):
    cached = options(nano, footage, "cosmos3_nano_lora", data={"cache": tmp_path / "cache"})
    cosmos("prepare", *cached, "--data.live_text=true")
    assert not (tmp_path / "cache/text").exists()
    run = fit(tmp_path / "run", [*cached, "--data.live_text=true"])
    assert_close(losses(run), losses(lora_run), rtol=1e-5, atol=0)
    assert "missing or stale" in refusal(capsys, "fit", *cached, f"--trainer.default_root_dir={tmp_path / 'other'}")


def test_frozen_matrices_never_take_the_memory_of_float32(nano, footage, tmp_path, monkeypatch):
    def load(net, weights, real=Cosmos3DiT.load_weights):
        seen.append(net.layers[0].mlp_moe_gen.up_proj.weight.dtype)
        real(net, weights)

    seen, trainer = [], {"precision": "bf16-mixed", "max_steps": 1}
    monkeypatch.setattr(Cosmos3DiT, "load_weights", load)
    fit(tmp_path, options(nano, footage, "cosmos3_nano_lora", trainer=trainer))
    assert seen == [torch.bfloat16]


def test_dropout_gives_the_empty_caption_and_its_positions(nano):
    module, pipe = released_module(nano).train(), opened(nano)
    module.conditioning.text_dropout, module.conditioning.frame_probabilities = 1.0, [1.0]
    seen, latents = [], torch.randn(1, tiny_cosmos3.CHANNELS, 3, 2, 2)
    module.net.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs[:2], output]))
    module.loss({"video": latents, "ai_caption": ["a cat"], "fps": torch.tensor([12.0]), "sample_seed": [0]})
    ids = pipe.tokenize_prompt("", add_resolution_template=False, add_duration_template=False)[0]
    expected, _ = tiny_cosmos3.call_diffusers(pipe, ids, seen[0][0], seen[1][0, 0].item(), torch.zeros(3), 12.0)
    assert_close(seen[2][0], expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_evaluate_scores_a_run_its_export_and_its_base(lora_run, footage, tmp_path, capsys):
    adapters = export_run(lora_run, tmp_path / "adapters.safetensors")
    assert "transformer.layers.0.self_attn.add_q_proj.lora_A.weight" in load_file(adapters)
    merged = export_run(load_module(lora_run).pretrained, tmp_path / "merged", lora=adapters)
    capsys.readouterr()
    cosmos(
        "evaluate",
        lora_run,
        merged,
        "--base",
        "--steps=2",
        "--json",
        "--no-features",
        f"--out={tmp_path / 'page.html'}",
    )
    scores = {each["run"]: each for each in json.loads(capsys.readouterr().out)}
    tuned, exported = scores.pop(str(lora_run)), scores.pop(merged)
    assert tuned["psnr"] == pytest.approx(exported["psnr"], abs=0.01)
    assert [tuned["val_loss"] < base["val_loss"] for base in scores.values()] == [True]


def test_layers_for_actions_that_the_base_lacks_join_its_export(tmp_path):
    base = tiny_cosmos3.write_pipeline(tmp_path / "early", action_gen=False)
    net = Cosmos3DiT.from_pretrained(base, action_gen=True, action_dim=6)
    assert net.action_proj_in.fc.weight.std().item() == pytest.approx(6**-0.5, rel=0.05)
    BaseFolder(str(base)).write_copy(net.state_dict(), net.config, "velocity", None, str(tmp_path / "out"))
    assert_close(opened(tmp_path / "out").transformer.action_proj_out.fc.weight, net.action_proj_out.fc.weight)


def test_exports_that_would_be_wrong_are_refused(full_run, edge, nano, tmp_path, capsys):
    (tmp_path / "mine/vae").mkdir(parents=True)
    damaged = shutil.copytree(edge, tmp_path / "damaged")
    next(damaged.glob("transformer/*.safetensors")).unlink()
    before = contents(edge)
    for arguments, message in [
        ([tmp_path / "model.pt"], "Cosmos 3 has no nvidia format"),
        ([tmp_path / "a.safetensors"], "no adapters. Use --format diffusers."),
        ([edge, "--overwrite"], "overlaps"),
        ([edge / "tuned"], "overlaps"),
        ([tmp_path / "mine"], "has vae already"),
        ([tmp_path / "out", f"--pretrained={nano}"], "hidden_act is relu2 here and silu"),
        ([tmp_path / "out", f"--pretrained={tmp_path / 'gone'}"], "which is gone"),
        ([tmp_path / "out", f"--pretrained={damaged}"], "Cannot read the weights"),
    ]:
        assert message in refusal(capsys, "export", full_run, *arguments)
    assert contents(edge) == before and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for number, rate in enumerate([8, 12, 12, 12, 30]):
        write_clip(root / f"{number}.mp4", numbered(9 + number), fps=rate)
    return root


def test_mixed_frame_rates_get_no_warning_but_repeated_frames_do(nano, mixed, tmp_path, capsys, caplog):
    def said(*arguments):
        caplog.clear()
        cosmos(*arguments)
        return "".join(capsys.readouterr()) + caplog.text

    typed = options(nano, mixed, "cosmos3_nano_lora", trainer={"max_steps": 1, "limit_val_batches": 0})
    assert "different frame rates" not in said("fit", *typed, f"--trainer.default_root_dir={tmp_path}")
    assert "different frame rates" not in said("check", mixed, "--config=cosmos3_edge", "--data.num_frames=9")
    assert "different frame rates" in said("check", mixed, "--config=quickstart")
    assert "frames repeat" in said("check", mixed, "--config=cosmos3_edge", "--data.num_frames=9", "--data.fps=12")


def test_the_encoders_load_without_a_progress_bar_and_leave_diffusers_own_on(nano, capsys):
    from diffusers.utils.logging import is_progress_bar_enabled

    assert len(list(nano.glob("vae/*.safetensors"))) > 1
    for encoder in (Wan22Tokenizer, Cosmos3TextEncoder):
        encoder(source=str(nano)).model(torch.device("cpu"))
    assert "Loading" not in capsys.readouterr().err and is_progress_bar_enabled()


@pytest.mark.parametrize("rates", [(8, 12, 12, 12, 30), (12, 8, 30, 12, 12), (30, 12, 12, 8, 12)])
def test_one_odd_clip_does_not_set_the_rate_of_a_runs_samples(rates, tmp_path):
    for number, rate in enumerate(rates):
        write_clip(tmp_path / f"{number}.mp4", numbered(9), fps=rate)
    data = FolderDataModule(tmp_path, height=32, width=32, val_fraction=0)
    data.setup("fit")
    assert data.clip_fps == 12


def test_a_video_is_continued_at_its_own_rate(lora_run, footage, mixed, tmp_path):
    for start, rate in [
        ([f"--video={mixed / '4.mp4'}"], 30),
        ([f"--video={mixed / '4.mp4'}", "--fps=15"], 15),
        ([f"--video={footage / 'images/cat.png'}"], 10),
    ]:
        cosmos("sample", lora_run, "--steps=1", f"--out={(out := tmp_path / 'on.mp4')}", *start)
        assert (sample_record(out)["fps"], probe(str(out)).fps) == (rate, rate)


@pytest.mark.parametrize("prompt", [{"subjects": "a cat", "context": "a lab"}, [{"subjects": "a cat"}]])
def test_a_dict_is_not_sampled_as_its_keys(nano, tmp_path, prompt):
    with pytest.raises(InputError, match="json.dumps"):
        released_module(nano).generate(prompt, steps=1, **SIZE)
    with pytest.raises(InputError, match="json.dumps"):
        sample_run(nano, tmp_path, prompt=prompt, steps=1, **SIZE)


def test_an_export_names_the_wording_that_it_cannot_record(lora_run, tmp_path, caplog):
    export_run(lora_run, tmp_path / "same.safetensors")
    assert "cannot record" not in caplog.text
    checkpoint = load_checkpoint(lora_run)
    checkpoint["hyper_parameters"]["text_encoder"]["init_args"] |= {"templates": False, "system_prompt": True}
    torch.save(checkpoint, tmp_path / "other.ckpt")
    export_run(tmp_path / "other.ckpt", tmp_path / "other.safetensors")
    assert "add_duration_template=False" in caplog.text and "use_system_prompt=True" in caplog.text


def test_weight_gradients_are_products_of_16_bit_factors(edge, footage, tmp_path, monkeypatch):
    """In float32, which the norms' weights are in, a step takes three times as long."""
    factors, add_product = [], working_weights._add_product

    def note(weight, a, b):
        factors.append((a.dtype, b.dtype))
        return add_product(weight, a, b)

    monkeypatch.setattr(working_weights, "_add_product", note)
    trainer = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "max_steps": 1}
    fit(tmp_path, options(edge, footage, "cosmos3_edge", trainer=trainer, model={"cuda_graphs": True}))
    assert set(factors) == {(torch.bfloat16, torch.bfloat16)}


@pytest.mark.gpu
def test_live_text_makes_the_host_wait_only_at_logging_steps(edge, footage, tmp_path):
    trainer = {"accelerator": "gpu", "precision": "bf16-mixed", "max_steps": 20, "log_every_n_steps": 10}
    trainer["callbacks+"] = "tests.test_gpu.ForbidSync"
    quiet = [f"--{name}=null" for name in ("validation", "preview", "checkpoint")]
    run = fit(tmp_path, [*options(edge, footage, "cosmos3_edge", trainer=trainer), *quiet])
    assert len(losses(run)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_the_shipped_graphs_learn_what_eager_does(edge, footage, tmp_path, capsys, fp8):
    trainer = {"accelerator": "gpu", "precision": "bf16-mixed", "max_steps": 12, "accumulate_grad_batches": 2}
    model = {"tokenizer.dtype": "bfloat16", "optimizer.lr": 1e-3}
    quiet = [f"--{name}=null" for name in ("validation", "checkpoint")]
    runs = {"eager": {"cuda_graphs": False}, "fast": {"compile": True, "fp8": fp8}}
    for name, changes in runs.items():
        fit(tmp_path / name, [*options(edge, footage, "cosmos3_edge", trainer=trainer, model=model | changes), *quiet])
    assert "cuda_graphs is no" not in capsys.readouterr().out
    assert_close(losses(tmp_path / "fast"), losses(tmp_path / "eager"), rtol=0.05 if fp8 else 0.02, atol=0)
