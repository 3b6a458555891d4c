"""The shipped configs train each released model from captions, and their runs sample as that model's makers do."""

import functools
import shutil

import numpy as np
import pytest
import torch
import yaml
from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT
from PIL import Image, ImageSequence
from safetensors.torch import load_file
from torch.testing import assert_close

from lightning_cosmos.diffusion import EDM, RectifiedFlow
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, load_module, released_module
from lightning_cosmos.networks import AnimaTextEncoder, LoRA, T5TextEncoder, WanTokenizer
from lightning_cosmos.runs import evaluate_runs, export_run
from lightning_cosmos.runs.folder import flatten
from tests import commands, tiny_models
from tests.media.clips import write_image
from tests.post_training import cosmos, fit, flags, losses, refusal, write_footage
from tests.released.surface import printed

# The config, the model's name, and its makers' guidance, steps and negative prompt.
MODELS = {
    "Video2World": ("predict2_2b_lora", "Predict2-2B-Video2World", 7, 35, DEFAULT_NEGATIVE_PROMPT),
    "Predict2.5": ("predict2_5_2b_lora", "Predict2.5-2B/post-trained", 7, 35, DEFAULT_NEGATIVE_PROMPT),
    "Text2Image": ("text2image_lora", "Predict2-2B-Text2Image", 4, 35, None),
    "Anima": ("anima_lora", "Anima", 3, 50, ""),
}
PREVIEW = {"every_n": 2, "on_start": True, "steps": 2, "guidance": None, "num_samples": 1}


class Trained:
    """Two steps from a cache, with the text encoder out of reach."""

    def __init__(self, folder, family):
        self.base = tiny_models.write_parts(folder / "base", tiny_models.parts_of(family))
        self.root, self.cache, self.family = folder / "data", folder / "cache", family
        self.frames = 1 if family in ("Text2Image", "Anima") else 9
        if self.frames > 1:
            write_footage(self.root)
        for name in ("cat", "dog") if self.frames == 1 else ():
            write_image(self.root / f"{name}.png").with_suffix(".txt").write_text(f"a {name}")
        cosmos("prepare", *self.flags())
        (self.base / "text_encoder").rename(folder / "away")
        self.run = fit(folder / "run", self.flags())
        (folder / "away").rename(self.base / "text_encoder")

    def flags(self, *more):
        data = {"cache": self.cache, "num_frames": self.frames}
        model = {"lora.rank": 2, "text_encoder.dtype": "float32", "val_noise_levels": 1}
        groups = {"data": data, "model": model, "trainer": {"max_steps": 2}, "preview": PREVIEW}
        return [*flags(self.base, self.root, MODELS[self.family][0], **groups), *more]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return functools.cache(lambda family: Trained(tmp_path_factory.mktemp("model"), family))


def picture(file):
    return np.asarray(Image.open(file).convert("RGB"))


@pytest.mark.parametrize("family", MODELS)
def test_a_run_samples_with_its_makers_settings(trained, tmp_path, family):
    run, (_, name, guidance, steps, negative) = trained(family).run, MODELS[family]
    module, out = load_module(run), tmp_path / "drawn.png"
    assert module.objective.sample_as == name
    cosmos("sample", run, "--prompt=a cat", f"--out={out}")
    negative = torch.zeros(1, 512, tiny_models.TEXT_WIDTH) if negative is None else negative
    drawn = module.generate("a cat", num_frames=1, guidance=guidance, steps=steps, negative_prompt=negative)
    assert np.array_equal(picture(out), drawn[0, :, 0].permute(1, 2, 0))
    other = module.generate("a cat", num_frames=1, guidance=guidance, steps=steps, negative_prompt="a dog")
    assert not torch.equal(drawn, other)


@pytest.mark.parametrize("family", ["Video2World", "Predict2.5", "Anima"])
def test_a_cache_gives_the_losses_and_previews_of_the_encoders(trained, tmp_path, capsys, family):
    """Predict2.5's is compared with a run that projects in the network, and so drops text before the projection."""
    cached = trained(family)
    more = ["--model.text_encoder.project=false"] if family == "Predict2.5" else []
    direct = fit(tmp_path, cached.flags("--data.cache=null", *more))
    warnings = capsys.readouterr().err
    assert "negative prompt" not in warnings and "no EMA weights" not in warnings
    assert_close(losses(direct), losses(cached.run), rtol=1e-5, atol=0)
    first, last = ((cached.run / f"samples/iter_00000000{step}.gif").read_bytes() for step in (0, 2))
    assert first == (direct / "samples/iter_000000000.gif").read_bytes() != last


@pytest.mark.slow
def test_the_cache_holds_projected_text_only_while_the_projection_is_frozen(trained, tmp_path, capsys):
    def widths(cache):
        return {load_file(file)["value"].shape for file in (cache / "text").iterdir()}

    lora = trained("Predict2.5")
    assert widths(lora.cache) == {(512, tiny_models.TEXT_WIDTH)}
    whole = [*lora.flags(), "--model.lora=null", "--preview=null"]
    assert "stale" in refusal(capsys, "fit", *whole, f"--trainer.default_root_dir={tmp_path}/stale")
    cosmos("prepare", *whole, cache := f"--data.cache={tmp_path}/cache")
    assert widths(tmp_path / "cache") == {(512, tiny_models.WIDE_TEXT_WIDTH)}
    run = fit(tmp_path / "whole", [*whole, cache])
    before, after = released_module(lora.base).net.crossattn_proj[0], load_module(run).net.crossattn_proj[0]
    assert not torch.equal(before.weight, after.weight)

    on_top = [*lora.flags(f"--model.init_from={run}"), f"--trainer.default_root_dir={tmp_path}/on_top"]
    assert "--model.text_encoder.project false" in refusal(capsys, "fit", *on_top)


def test_dropped_text_is_the_same_before_and_after_the_projection(trained):
    module = load_module(trained("Predict2.5").run)
    text, wide_zeros = module.embed("a cat"), torch.zeros(1, 512, tiny_models.WIDE_TEXT_WIDTH)
    assert_close(module.text_encoder.no_text(text).expand_as(text), module.net.crossattn_proj(wide_zeros))
    with pytest.raises(InputError, match="padded with zeros, as T5's are"):
        module.generate(torch.cat([text[:, :5], 0 * text[:, 5:]], 1))


def test_a_projection_that_changes_after_loading_is_followed(trained):
    base = trained("Predict2.5").base
    modules = released_module(base, lora=LoRA(rank=2)), released_module(base)
    options = {"num_frames": 1, "height": 32, "width": 32, "steps": 2, "guidance": None}
    before = modules[0].generate("a cat", **options)
    for module in modules:
        module.net.crossattn_proj[0].weight.data *= 2
    first, second = (module.generate("a cat", **options) for module in modules)
    assert torch.equal(first, second) and not torch.equal(first, before)


def test_a_single_file_export_of_anima_holds_its_text_adapter(trained, tmp_path):
    anima = trained("Anima")
    adapter = tiny_models.anima()["text_conditioner"].state_dict()
    for number, source in enumerate((anima.run, anima.base)):
        cosmos("export", source, file := tmp_path / f"{number}.pt")
        entries = {name.partition("net.llm_adapter.")[2]: tensor for name, tensor in torch.load(file).items()}
        assert_close({name: tensor for name, tensor in entries.items() if name}, dict(adapter), rtol=0, atol=0)
    parts = {
        "tokenizer": WanTokenizer(source=str(anima.base)),
        "text_encoder": AnimaTextEncoder(source=str(anima.base)),
    }
    options = {"height": 32, "width": 32, "steps": 2, "guidance": None}
    drawn = released_module(tmp_path / "0.pt", **parts).generate("a cat", **options)
    assert_close(drawn, load_module(anima.run).generate("a cat", **options), rtol=0, atol=1)


def sampled(source, *options):
    """A picture with the source's own sampler and guidance."""
    size = ["--height=32", "--width=32", "--steps=3", "--prompt=a cat"]
    cosmos("sample", source, *size, *options, f"--out={(out := f'{source}.png')}")
    return picture(out).astype(int)


def test_a_diffusers_export_of_anima_is_opened_as_anima(trained, tmp_path, capsys):
    anima, other = trained("Anima"), trained("Text2Image")
    cosmos("export", anima.run, exported := tmp_path / "exported")
    assert np.abs(sampled(exported, f"--pretrained={anima.base}") - sampled(anima.run)).max() <= 1
    bare = shutil.copytree(anima.base / "transformer", tmp_path / "bare")  # nothing in it says so
    assert np.array_equal(sampled(bare, f"--pretrained={anima.base}"), sampled(anima.base))
    with pytest.raises(InputError, match="has a t5 text encoder"):
        released_module(exported, pipeline=other.base).embed("a cat")
    encoders = [f"--model.{part}.source={other.base}" for part in ("tokenizer", "text_encoder")]
    options = other.flags(f"--model.pretrained={exported}", *encoders, f"--trainer.default_root_dir={tmp_path}/run")
    assert "Use --config anima_lora" in refusal(capsys, "fit", *options)


@pytest.mark.parametrize("name", ["post-trained", "model.pt"])
def test_an_export_keeps_its_stage_under_any_name(trained, tmp_path, name):
    distilled = shutil.copytree(trained("Predict2.5").base, tmp_path / "distilled")
    cosmos("export", distilled, exported := tmp_path / name)
    assert np.array_equal(sampled(exported, f"--pretrained={distilled}"), own := sampled(distilled))
    assert not np.array_equal(sampled(exported, f"--pretrained={distilled}", "--model=Predict2.5-2B/post-trained"), own)


@pytest.mark.parametrize("sample_as", ["pretrained", "null"])
def test_an_export_of_a_run_keeps_the_stage_of_its_base(trained, tmp_path, sample_as):
    lora = trained("Predict2.5")
    base = shutil.copytree(lora.base, tmp_path / "pre-trained")
    changes = [f"--model.pretrained={base}", f"--model.objective.sample_as={sample_as}", "--data.cache=null"]
    run = fit(tmp_path / "run", lora.flags(*changes, "--preview=null", "--trainer.max_steps=1"))
    cosmos("export", run, tmp_path / "exported")
    assert released_module(tmp_path / "exported", pipeline=base).objective.sampler == "shift"


def test_the_text_adapter_of_a_whole_fine_tune_moves_with_its_base(trained, tmp_path):
    anima = trained("Anima")
    cosmos("export", anima.base, file := tmp_path / "anima.pt")
    changes = [f"--model.{part}.source={anima.base}" for part in ("tokenizer", "text_encoder")]
    changes += [f"--model.pretrained={file}", "--model.lora=null", "--data.cache=null", "--preview=null"]
    before = sampled(run := fit(tmp_path / "run", anima.flags(*changes)))
    assert np.array_equal(sampled(run, f"--pretrained={file.rename(tmp_path / 'moved.pt')}"), before)


def test_a_diffusers_export_says_that_it_lacks_the_text_adapter_of_a_file(trained, tmp_path, caplog):
    export_run(trained("Anima").run, tmp_path / "of_the_pipeline")
    file = export_run(trained("Anima").run, tmp_path / "anima.pt")
    assert "text adapter" not in caplog.text
    export_run(file, tmp_path / "of_a_file")
    assert f"leaves out the text adapter of {file}" in caplog.text


def test_a_picture_does_not_go_on(trained, capsys):
    assert "leave --frames and --then out" in refusal(capsys, "sample", trained("Anima").run, "--frames=9")


def test_a_model_cannot_be_named_as_one_with_another_network(trained, capsys):
    named = "--model=Predict2-2B-Video2World"
    assert "has the network of Text2Image" in refusal(capsys, "sample", trained("Text2Image").base, named)


@pytest.mark.parametrize("family", MODELS)
def test_an_export_ties_with_its_run(trained, tmp_path, family):
    own, exported = trained(family), export_run(trained(family).run, tmp_path / "exported")
    with pytest.raises(InputError, match="exported has no VAE. Give the model's pipeline in --pretrained"):
        evaluate_runs(own.run, exported)
    run, result = evaluate_runs(own.run, exported, pretrained=own.base, samples=0)
    assert result["val_loss"] == pytest.approx(run["val_loss"], rel=1e-5)
    assert result["against"][0]["val_loss"]["verdict"] == "within noise"


@pytest.mark.slow
def test_two_sharded_ranks_train_and_preview_on_projected_text_as_one_does(trained, tmp_path):
    first, *rest = trained("Predict2.5").flags()
    single = fit(tmp_path / "single", [first, *rest, "--data.batch_size=2"])
    commands.cosmos(
        ["fit", first, "--config=fsdp", *rest, "--trainer.devices=2", f"--trainer.default_root_dir={tmp_path}/two"]
    )
    assert_close(losses(tmp_path / "two"), losses(single), rtol=1e-4, atol=0)
    previews = [
        ImageSequence.all_frames(Image.open(run / "samples/iter_000000000.gif")) for run in (single, tmp_path / "two")
    ]
    one, two = (np.asarray(frames[-1].convert("RGB"), dtype=float) for frames in previews)
    assert np.abs(one - two).mean() < 0.05 * one.std()  # rounding may choose another palette


def test_a_run_from_before_sample_as_resumes_and_samples_as_it_did(trained, tmp_path, capsys):
    options = trained("Video2World").flags("--preview=null")
    run = fit(tmp_path / "run", [*options, "--model.objective.sample_as=null"])
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["model"]["init_args"]["objective"]["init_args"]["sample_as"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    module = load_module(fit(run, [*options, "--trainer.max_steps=3"]))
    assert "keeps them" in capsys.readouterr().out and list(commands.column(run, "train/loss")) == [1, 2, 3]
    options = {"num_frames": 1, "steps": 2}
    no_text = module.generate("a cat", guidance=7.0, negative_prompt=torch.zeros(1, 512, 16), **options)
    assert torch.equal(module.generate("a cat", guidance=None, **options), no_text)


def test_a_preview_does_not_end_a_run_that_needs_no_encoder(trained, tmp_path, capsys):
    cached = trained("Video2World")
    (cached.base / "vae").rename(tmp_path / "vae")
    try:
        run = fit(tmp_path / "run", cached.flags())
    finally:
        shutil.move(tmp_path / "vae", cached.base)
    assert "there is no preview of iteration 0" in capsys.readouterr().err
    assert torch.equal(losses(run), losses(cached.run))  # so previews do not change a run, either


def test_own_settings_go_before_the_releases(trained, caplog):
    base = trained("Video2World").base

    def module(objective):
        parts = {"tokenizer": WanTokenizer(), "text_encoder": T5TextEncoder()}
        return DiffusionModule(pretrained=base, objective=objective, **parts)

    own = module(EDM(sample_as="pretrained", guidance=0.0, negative_prompt="blur"))
    assert own.sampling_options() == {"guidance": 0.0, "steps": 35} and own.standing_captions() == ["blur"]
    assert own.release_size() == (93, 704, 1280, 16)
    assert "scaling is edm here, and rectified_flow in Predict2-2B-Video2World" in caplog.text
    assert module(RectifiedFlow(sample_as="pretrained")).standing_captions() == []
    assert "trains with another objective" in caplog.text
    with pytest.raises(InputError, match="sample_as Anima needs the objective RectifiedFlow"):
        module(EDM(sample_as="Anima")).sampling_options()
    with pytest.raises(InputError, match="sampler is ddim; use even, shift, karras"):
        RectifiedFlow(sampler="ddim")


def test_a_setting_of_a_part_can_be_put_back_to_null():
    nulls = ["--model.objective.sample_as", "null", "--model.lora.alpha=4", "--model.init_args.lora.alpha=null"]
    values = flatten(yaml.safe_load(printed("fit", "--config=anima_lora", *nulls, "--print_config")))
    wanted = {"objective.sample_as": None, "objective.shift": 1.0, "lora.alpha": None, "lora.rank": 32}
    assert {name: values[f"model.{name}"] for name in wanted} == wanted
