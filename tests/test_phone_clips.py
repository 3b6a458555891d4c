"""The page from phone clips to a better model, run from top to bottom with a tiny model in the released one's place."""

import contextlib
import io
import json
import os
import shlex
from unittest import mock

import pytest
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_anima_lora_to_diffusers
from safetensors.torch import load_file

from lightning_cosmos.media.frames import read_frames
from lightning_cosmos.runs import load_module, sample_record
from tests.footage import footage
from tests.media.clips import decode_all, write_clip, write_image
from tests.modules.test_start_weights import assert_same_output
from tests.post_training import cosmos
from tests.test_docs import PHONE_CLIPS, blocks, commands
from tests.tiny_models import transformer, write_pipeline

pytestmark = pytest.mark.slow

BASE = "nvidia/Cosmos-Predict2-2B-Video2World"  # a folder of that name goes before the hub
SIZE = ["--data.num_frames=9", "--data.height=32", "--data.width=64"]
SMALL = [*SIZE, "--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.max_steps=30"]
SMALL += ["--model.compile=false", "--model.optimizer.lr=0.01", "--model.scheduler.warm_up_steps=0"]
SMALL += ["--data.num_workers=0"]
ADDED = {"check": [*SIZE, "--json"], "prepare": SMALL, "fit": SMALL, "sample": ["--steps=2"]}
ADDED["evaluate"] = ["--steps=2", "--no-features", "--json"]


def film(folder, start):
    """A wide clip, a square one, and an upright one that is stored on its side, as phones do."""
    shapes = {"bikes.mp4": (72, 128, 18), "bigbuckbunny.mp4": (96, 96, 12), "carphone_pristine.mp4": (72, 128, 18)}
    for number, (name, (height, width, count)) in enumerate(shapes.items()):
        frames = read_frames(footage(name), range(start, start + count), (height, width))
        turn = (lambda stream: stream.set_display_rotation(90)) if number == 2 else None
        file = write_clip(folder / f"IMG_{start + number:04}.{'MOV' if turn else 'mp4'}", frames, fps=30, prepare=turn)
        file.with_suffix(".txt").write_text(f"Scene {number}")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Its folder, what each command printed, and the names that its Python made."""
    folder, printed, names = tmp_path_factory.mktemp("phone"), {}, {}
    write_pipeline(folder / BASE)
    for name, start in (("clips", 0), ("clips", 30), ("held_out", 60), ("held_out", 90)):
        film(folder / name, start)
    write_image(folder / "first.png", decode_all(footage("bikes.mp4"))[0, :, :153])
    with contextlib.chdir(folder), mock.patch.dict(os.environ):
        for command in map(shlex.split, commands(PHONE_CLIPS)):
            of_the_base = ["--height=32", "--width=32", "--num_frames=5"] * (BASE in command)
            with contextlib.redirect_stdout(output := io.StringIO()):
                cosmos(*command, *ADDED.get(command[0], ()), *of_the_base)
            printed[command[0]] = output.getvalue()
        for code in blocks(PHONE_CLIPS, "python"):
            exec(code, names)
    return folder, printed, names


def test_every_clip_trains_in_its_own_shape(page):
    report = json.loads(page[1]["check"])
    assert len(report["usable"]) == 6 and not report["skipped"]
    assert {file["bucket"] for file in report["usable"]} == {"64x32x9", "32x32x5", "32x64x9"}


def test_the_model_gets_better_on_clips_that_it_has_not_seen(page):
    scores = {"base" if BASE in each["run"] else "run": each["val_loss"] for each in json.loads(page[1]["evaluate"])}
    assert scores["run"] < 0.8 * scores["base"]
    assert "Scene 2" in (page[0] / "scores.html").read_text()


def test_an_upright_picture_goes_on_for_two_upright_chunks(page):
    assert decode_all(page[0] / "dog.mp4").shape == (17, 64, 32, 3)
    assert sample_record(page[0] / "weaker.mp4")["weights"]["lora"][0]["strength"] == 0.7


def test_both_exports_are_the_trained_model(page):
    folder, _, names = page
    adapted, trained = transformer(), load_module(folder / "runs/predict2_2b_lora").net
    adapted.load_lora_adapter(_convert_non_diffusers_anima_lora_to_diffusers(load_file(folder / "dog.safetensors")))
    for model in (adapted, names["transformer"]):
        assert_same_output(model, trained)
