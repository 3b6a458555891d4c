"""`cosmos sample` beyond one clip of one run: long videos, lists of prompts and seeds, ranks, and base models."""

import json
import os

import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos2_5_predict import DEFAULT_NEGATIVE_PROMPT
from PIL import Image

from lightning_cosmos import storage
from lightning_cosmos.data.folders.outputs import is_marked
from lightning_cosmos.errors import InputError
from lightning_cosmos.media.writing import encode_media
from lightning_cosmos.modules import generate_chunks, load_module, released_module
from lightning_cosmos.networks import T5TextEncoder
from lightning_cosmos.runs import export_run, sample_record, sample_run, sampling
from lightning_cosmos.runs.prompt_files import read_prompts
from lightning_cosmos.storage.reading import Source
from tests import commands
from tests.media.clips import decode_all, photo, write_image
from tests.memory import Allocations
from tests.networks.test_lora_files import foreign
from tests.post_training import cosmos, fit, flags, refusal, write_footage
from tests.tiny_models import parts_of, write_parts, write_pipeline

SIZE = ["--num_frames=5", "--height=16", "--width=32", "--steps=2"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_pipeline(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    return fit(folder / "run", flags(base, write_footage(folder / "footage"), model={"lora.rank": 2}))


@pytest.fixture(scope="module")
def module(run):
    return load_module(run)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def strip(clips):
    return torch.cat(clips[0].unbind(1), -1).permute(1, 2, 0).numpy()


def pixels(file):
    return np.asarray(Image.open(file))


@pytest.mark.parametrize("overlap", [1, 5])
def test_three_chunks_equal_three_manual_calls(run, module, tmp_path, overlap):
    start, options = torch.tensor(photo(32, 32)).permute(2, 0, 1)[None, :, None], {"steps": 2, "guidance": None}
    first = module.generate("up", given=start, seed=7, **options)
    second = module.generate("down", given=first[:, :, -overlap:], seed=8, **options)
    third = module.generate("down", given=second[:, :, -overlap:], seed=9, **options)
    expected = torch.cat([first, second[:, :, overlap:], third[:, :, overlap:]], dim=2)
    whole = 9 + 2 * (9 - overlap)
    command = ["sample", run, f"--image={write_image(tmp_path / 'in.png', photo(32, 32))}", "--steps=2", "--seed=7"]
    command += ["--prompt=up", "--then=down", *[f"--overlap={overlap}"] * (overlap > 1)]
    for more, frames in ([f"--frames={whole - 2}"], whole - 2), (["--then=down"], whole), ([], 18 - overlap):
        cosmos(*command, *more, "--out=a.png")
        assert np.array_equal(pixels("a.png"), strip(expected[:, :, :frames]))
    cosmos(*command, f"--frames={whole}", "--out=a.mp4")
    (tmp_path / "at_once.mp4").write_bytes(encode_media(expected[0].permute(1, 2, 3, 0).numpy(), ".mp4", 10))
    assert np.array_equal(decode_all("a.mp4"), decode_all("at_once.mp4"))


def test_chunks_in_float8_equal_manual_calls_in_it(run, module):
    options = {"steps": 2, "guidance": None, "num_frames": 5}
    clips = {dtype: module.generate("up", dtype=dtype, **options) for dtype in ("float8", "bfloat16")}
    second = module.generate("up", given=clips["float8"][:, :, -1:], seed=1, dtype="float8", **options)
    cosmos("sample", run, "--prompt=up", "--steps=2", "--num_frames=5", "--frames=9", "--dtype=float8", "--out=a.png")
    assert np.array_equal(pixels("a.png"), strip(torch.cat([clips["float8"], second[:, :, 1:]], dim=2)))
    assert not torch.equal(*clips.values())


def test_any_length_is_met_with_the_fewest_chunks(module):
    for frames in (1, 4, 5, 6, 9, 10):
        chunks = generate_chunks(module, "up", frames, num_frames=5, height=16, width=16, steps=1)
        lengths = [chunk.shape[2] for chunk in chunks]
        assert sum(lengths) == frames and all(lengths) and lengths[:-1] == [5, 4][: len(lengths) - 1]


def test_twenty_chunks_hold_no_more_tensors_than_two(tmp_path):
    """On pixels, with a network so small that the frames are most of the memory."""
    commands.fit(tmp_path / "run", {"trainer.max_steps": 1, "preview": None})
    peaks = {}
    for chunks in (2, 20):
        with Allocations() as allocations:
            sample_run("run", "a.mp4", frames=1 + 8 * chunks, num_frames=9, height=32, width=32, steps=1)
        peaks[chunks] = allocations.peak
        assert len(decode_all("a.mp4")) == 1 + 8 * chunks
    assert peaks[20] == peaks[2]


def test_each_prompt_and_seed_gives_the_video_that_it_gives_alone(run, module, monkeypatch):
    loads, load = [], T5TextEncoder._load
    monkeypatch.setattr(T5TextEncoder, "_load", lambda *args: loads.append(1) or load(*args))
    cosmos("sample", run, "--prompt=up", "--prompt=down", "--seed=-1,3-4", "--seed=3", "--steps=2", "--out=a.png")
    assert sample_record("a-000-seed3.png")["negative_prompt"] == DEFAULT_NEGATIVE_PROMPT
    assert len(loads) == 1 and len(os.listdir()) == 6
    monkeypatch.setattr(sampling, "_TEXT_BYTES", 0)
    again = sample_run(run, "b.png", prompt=["up", "down"], seed=[3], steps=2)
    assert again == ["b-000-seed3.png", "b-001-seed3.png"] and len(loads) == 3
    for number, prompt in enumerate(["up", "down"]):
        assert np.array_equal(pixels(again[number]), pixels(f"a-00{number}-seed3.png"))
        for seed in (-1, 3, 4):
            alone = module.generate(prompt, num_frames=1, seed=seed, steps=2, guidance=None)
            assert np.array_equal(pixels(f"a-00{number}-seed{seed}.png"), strip(alone))


@pytest.mark.parametrize("suffix", [".mp4", ".gif", ".png"])
def test_a_file_records_how_it_was_made_and_stays_out_of_training_data(run, base, tmp_path, suffix):
    prompt, (lora, _) = 'a "猫"\n<b>=1;#\\ 🙂 ' + "long " * 3000, foreign(tmp_path / "a.safetensors", "kohya")
    options = [f"--prompt={prompt}", "--then=x", "--seed=5", "--guidance=2", "--negative_prompt=blur", "--no-ema"]
    cosmos("sample", run, *SIZE, *options, "--lora=a.safetensors:0.5", f"--out=a{suffix}")
    weights = {"source": str(run), "iteration": 4, "ema": False, "base": str(base)}
    assert sample_record(f"a{suffix}") == {
        "prompts": [prompt, "x"],
        "seed": 5,
        "weights": weights | {"lora": [{"file": lora, "strength": 0.5}]},
        **{"guidance": 2, "steps": 2, "negative_prompt": "blur"},
        **{"num_frames": 5, "height": 16, "width": 32, "frames": None, "overlap": 1},
    }
    with Source(f"a{suffix}") as source:
        assert is_marked(source)
    (tmp_path / f"b{suffix}").write_bytes(encode_media(photo(16, 16)[None], suffix, 8))
    with pytest.raises(InputError, match="has no record"):
        sample_record(f"b{suffix}")


def test_a_file_of_prompts_goes_to_a_folder_here_or_on_s3(run, tmp_path, bucket):
    (tmp_path / "p.json").write_text(json.dumps(["up", ["left", "right"]]))
    for out in ([], [f"--out={bucket}/out"]):
        cosmos("sample", run, *SIZE, "--prompt_file=p.json", *out)
    for name, prompts, frames in (("000-seed0.mp4", ["up"], 5), ("001-seed0.mp4", ["left", "right"], 9)):
        assert storage.read_bytes(f"{bucket}/out/{name}") == storage.read_bytes(f"samples-0/{name}")
        assert (sample_record(f"{bucket}/out/{name}")["prompts"], len(decode_all(f"samples-0/{name}"))) == (
            prompts,
            frames,
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_prompts_are_read_however_they_were_saved(tmp_path, encoding, end):
    prompts = ["a café, at night", '[wide] "up"; #1']
    (tmp_path / "p.TXT").write_bytes(end.join([*prompts, ""]).encode(encoding))
    assert read_prompts("p.TXT") == [[prompt] for prompt in prompts]


def test_a_json_caption_of_cosmos_3_is_one_prompt(tmp_path):
    caption = {"subjects": [{"description": "a cat"}], "fps": 24}
    line, laid_out = json.dumps(caption), json.dumps(caption, indent=2)
    for name, content, expected in [
        ("p.json", laid_out, [[line]]),
        ("p.json", json.dumps([caption, ["up", caption]]), [[line], ["up", line]]),
        ("p.txt", laid_out, [[line]]),
        ("p.txt", f"{line}\nup\n{line}", [[line], ["up"], [line]]),
    ]:
        (tmp_path / name).write_text(content)
        assert read_prompts(name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "prompt\na cat", "give a .txt file"),
        ("p.txt", " \n", "no prompt in it"),
        ("p.txt", '["a", "b"]', "looks like JSON"),
        ("p.txt", '[\n{"subjects": "a"}\n]', "looks like JSON"),
        ("p.txt", "{\\rtf1 a}", "rich text"),
        ("p.txt", "a" * 20_001, "over the limit"),
        ("p.json", '["a",]', "trailing comma"),
        ("p.json", '{"prompt": "a"}', "it is no list"),
        ("p.json", '["a", []]', "entry 2"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_is_no_list_of_prompts_is_refused(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in refusal(capsys, "sample", "run", f"--prompt_file={name}")


def test_ranks_share_several_videos_but_not_one(run, monkeypatch, capsys):
    command = ["sample", run, *SIZE, "--prompt=up"]
    cosmos(*command, "--seed=0-2", "--out=alone")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for rank, names in ((1, ["000-seed1.mp4"]), (0, sorted(os.listdir("alone")))):
        monkeypatch.setenv("SLURM_PROCID", str(rank))
        cosmos(*command, "--seed=0-2", "--out=shared")
        assert sorted(os.listdir("shared")) == names
        cosmos(*command, f"--seed={rank}", f"--out={rank}.mp4")
        assert storage.read_bytes(f"{rank}.mp4") == storage.read_bytes(f"shared/000-seed{rank}.mp4")
    assert all(storage.read_bytes(f"shared/{name}") == storage.read_bytes(f"alone/{name}") for name in names)
    assert "--out FOLDER" in refusal(capsys, *command, "--seed=0-2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    cosmos(*command, "--seed=0-2", "--out=all", "--num_shards=1")
    assert len(os.listdir("all")) == len(sample_run(run, "python", seed=range(3), steps=1, num_frames=1)) == 3


@pytest.mark.slow
def test_under_torchrun(run, tmp_path):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={commands.free_port()}"]
    command = ["sample", run, *SIZE, "--prompt=up", "--seed=0-2"]
    said = commands.run_python("-m", "torch.distributed.run", *launch, "-m", "lightning_cosmos", *command, "--out=two")
    assert "Rank 1 of 2 makes 1 of the 3" in said and said.count("Wrote") == 3
    cosmos(*command, "--out=one")
    for name in os.listdir("one"):
        assert np.array_equal(decode_all(f"two/{name}"), decode_all(f"one/{name}"))


@pytest.mark.parametrize("family", ["Text2Image", "Video2World", "Predict2.5", "Anima"])
def test_a_base_model_needs_no_run_and_takes_lora_files(tmp_path, family):
    """The reference has the same change in its own files."""
    parts, size = parts_of(family), {"num_frames": 1, "height": 16, "width": 32, "steps": 2}
    base, options = write_parts(tmp_path / "base", parts), [f"--{name}={value}" for name, value in size.items()]
    cosmos("sample", base, "--prompt=up", *options, "--out=plain.png")
    assert np.array_equal(pixels("plain.png"), strip(released_module(base).generate("up", guidance=None, **size)))
    assert sample_record("plain.png")["weights"] == {"source": str(base)}
    for seed, (style, strength) in enumerate({"kohya": 0.5, "comfyui": -1}.items()):
        file, changes = foreign(tmp_path / f"{style}.safetensors", style, seed)
        options.append(f"--lora={file}:{strength}")
        for name, change in changes.items():
            parts["transformer"].get_parameter(name).data += strength * change
    cosmos("sample", base, "--prompt=up", *options, "--out=adapted.png")
    expected = strip(load_module(write_parts(tmp_path / "other", parts)).generate("up", guidance=None, **size))
    assert np.abs(pixels("adapted.png") - expected.astype(int)).max() <= 1
    assert np.abs(pixels("plain.png") - expected.astype(int)).max() > 5


@pytest.mark.parametrize("name", ["folder", "model.pt"])
def test_an_export_samples_as_its_run_with_the_encoders_of_its_base(run, base, capsys, name):
    options, exported = ["--prompt=up", *SIZE], export_run(run, name)
    cosmos("sample", run, *options, "--out=run.png")
    cosmos("sample", exported, f"--pretrained={base}", *options, "--out=export.png")
    assert np.abs(pixels("run.png") - pixels("export.png").astype(int)).max() <= 1
    assert "pipeline in --pretrained" in refusal(capsys, "sample", exported, *options)


def test_a_checkpoint_may_be_named_like_a_models_file(run, module):
    storage.copy(run / "checkpoints/iter_000000004.ckpt", "last.pt")
    torch.testing.assert_close(load_module("last.pt").state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--frames=0"], "--frames is 0"),
        (["--frames=20", "--overlap=2"], "use 1, 5, and so on"),
        (["--frames=20", "--overlap=9"], "Raise --num_frames"),
        (["--frames=20", "--num_frames=1"], "Raise --num_frames"),
        (["--frames=9", "--prompt=a", "--then=b"], "raise it to 17"),
        (["--frames=1", "--image=in.png"], "leave none to generate"),
        (["--then=b", "--prompt=a"], "--then continues a --prompt"),
        (["--prompt=a", "--prompt_file=p.txt"], "Leave one out"),
        (["--prompt_file=p.txt"], "p.txt: the file is missing"),
        (["--prompt=a", "--prompt=b", "--embedding=e.npy"], "stands for one prompt"),
        (["--seed=3-1"], "rising ranges"),
        (["--seed=1.5"], "whole numbers"),
        (["--seed=0-99999999999999"], "ask for 1 to 100,000"),
        (["--seed=1,2", "--shard=2", "--num_shards=2"], "--shard counts from 0"),
        (["--model=Anima"], "a run knows its own"),
    ],
)
def test_refusals(run, tmp_path, capsys, options, message):
    write_image(tmp_path / "in.png")
    assert message in refusal(capsys, "sample", run, *options)
    assert os.listdir() == ["in.png"]


def test_zoom_repeats_each_pixel(run, capsys):
    for zoom in (1, 3):
        cosmos("sample", run, "--steps=1", f"--zoom={zoom}", f"--out={zoom}.png")
    assert np.array_equal(pixels("3.png"), np.kron(pixels("1.png"), np.ones((3, 3, 1), np.uint8)))
    assert "--zoom is 0" in refusal(capsys, "sample", run, "--zoom=0")
