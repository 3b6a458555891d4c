import av
import numpy as np
import pytest
import torch
from PIL import Image

from lightning_cosmos import build
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.data import FolderDataModule, save_clip
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule, load_module
from tests import commands
from tests.media.clips import decode_all, numbered, numbers_of, photo, write_clip, write_image
from tests.post_training import cosmos, fit, flags, refusal, write_footage
from tests.tiny_models import write_pipeline


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    options = flags(write_pipeline(folder / "base"), write_footage(folder / "footage"), "predict2_2b_full")
    return fit(folder / "run", options)


def picture(run, folder, *options):
    cosmos("sample", run, "--steps=2", f"--out={folder}/out.png", *options)
    return np.asarray(Image.open(folder / "out.png"))


def test_defaults_and_every_option_reach_the_sampler(run, tmp_path):
    def expected(prompt="", ema=True, **changes):
        options = {"num_frames": 1, "height": 32, "width": 32, "steps": 2, "guidance": 7.0, "seed": 0, **changes}
        return load_module(run, ema=ema).generate(prompt, **options)[0, :, 0].permute(1, 2, 0).numpy()

    default = picture(run, tmp_path)
    assert np.array_equal(default, expected())
    changes = {"seed": 1, "steps": 3, "guidance": 0.0, "prompt": "a cat", "negative_prompt": "a dog", "width": 48}
    for name, value in {**changes, "ema": False}.items():
        drawn = picture(run, tmp_path, "--no-ema" if name == "ema" else f"--{name}={value}")
        assert np.array_equal(drawn, expected(**{name: value})) and not np.array_equal(drawn, default), name


def test_clips_have_the_training_size_and_rate_and_overwrite_nothing(run, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for options in ([], [], ["--out=a.GIF", "--fps=5", "--num_frames=5"]):
        cosmos("sample", run, "--steps=1", *options)
    assert "without --image or --video" in caplog.text
    assert decode_all("sample-0.mp4").shape == (9, 32, 32, 3)
    assert (tmp_path / "sample-0.mp4").read_bytes() == (tmp_path / "sample-1.mp4").read_bytes()
    with av.open("sample-0.mp4") as container, Image.open("a.GIF") as gif:
        assert (container.streams.video[0].average_rate, gif.n_frames, gif.info["duration"]) == (10, 5, 200)


def test_an_image_goes_through_the_vae_and_starts_the_clip(run, tmp_path):
    strip = picture(run, tmp_path, f"--image={write_image(tmp_path / 'in.png', photo(32, 32))}")
    tokenizer, pixels = load_module(run).tokenizer, torch.tensor(photo(32, 32)).permute(2, 0, 1)[None, :, None]
    assert strip.shape == (32, 9 * 32, 3)
    assert np.array_equal(strip[:, :32], tokenizer.decode(tokenizer.encode(pixels))[0, :, 0].permute(1, 2, 0))


def test_a_video_is_continued_from_its_last_frames(tmp_path):
    options = ["--config=quickstart", "--trainer.max_steps=1", "--data.demo_files=8", "--preview=null"]
    run = fit(tmp_path / "run", options)  # on pixels, where the given frames stay readable
    clip = [f"--video={write_clip(tmp_path / 'in.mp4', numbered(20))}", "--height=48", "--width=64"]
    for options, expected in (([], [18, 19]), (["--given_frames=3"], [17, 18, 19])):
        frames = np.stack(np.split(picture(run, tmp_path, *clip, *options), 4, axis=1))
        assert numbers_of(frames[: len(expected)]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=a.avi"], "must end in .mp4, .gif, .png"),
        (["--num_frames=6"], "num_frames 6 (nearest: 5 or 9)"),
        (["--height=0", "--image=in.mp4"], "height 0 (nearest: 16)"),
        (["--steps=0"], "use 1 or more"),
        (["--fps=0"], "--fps is 0"),
        (["--device=gpu"], "no device gpu"),
        (["--image=typo.png"], "no file typo.png"),
        (["--image=empty.png"], "empty.png: the file is empty"),
        (["--embedding=empty.png"], "empty.png: not a known kind"),
        (["--given_frames=5"], "needs a --video"),
        (["--video=in.mp4", "--given_frames=3"], "use 1, 5, and so on"),
        (["--video=in.mp4", "--given_frames=5"], "It has 4 frame(s)"),
    ],
)
def test_refusals(run, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "in.mp4", numbered(4))
    (tmp_path / "empty.png").touch()
    assert message in refusal(capsys, "sample", run, *options)


class MyFolder(FolderDataModule):
    pass


def test_python_draws_at_the_training_size_and_saves_it(tmp_path):
    options = commands.options(tmp_path, {"trainer.max_steps": 1, "preview": None})
    trainer, model, _ = build("quickstart", options)
    with pytest.raises(InputError, match="Give num_frames, height and width"):
        model.generate("a disc", height=8, width=8)
    trainer.fit(model, datamodule=MyFolder(demo_files=8, num_frames=2, height=8, width=12))
    for module in (model, load_module(tmp_path), DiffusionModule.load_from_checkpoint(find_checkpoint(tmp_path))):
        assert module.generate("a disc", steps=1).shape == (1, 3, 2, 8, 12)
    clips = model.generate("a disc", steps=1, width=4)
    save_clip(clips[0], tmp_path / "strip.png")
    assert np.array_equal(Image.open(tmp_path / "strip.png"), torch.cat(clips[0].unbind(1), -1).permute(1, 2, 0))
    with pytest.raises(InputError, match=r"generate\(...\)\[0\]"):
        save_clip(clips, tmp_path / "all.gif")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_and_the_command_give_the_same_pixels_in_every_precision(tmp_path, device):
    commands.fit(tmp_path, {"preview": None})
    module, pixels = load_module(tmp_path).to(device), {}
    for dtype in (None, "float32", "bfloat16"):
        options = {"guidance": 1.5, "seed": 3, "num_frames": 3} | ({"dtype": dtype} if dtype else {})
        flags = (f"--{name}={value}" for name, value in options.items())
        pixels[dtype] = picture(tmp_path, tmp_path, "--prompt=a disc", f"--device={device}", *flags)
        clip = module.generate("a disc", steps=2, **options)[0].cpu()
        assert np.array_equal(pixels[dtype], torch.cat(clip.unbind(1), -1).permute(1, 2, 0))
    assert not np.array_equal(pixels["float32"], pixels["bfloat16"])
    assert np.array_equal(pixels[None], pixels["bfloat16" if device == "cuda" else "float32"])


def test_a_run_on_images_draws_a_picture_and_says_why_it_continues_none(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    write_image(tmp_path / "photos/a.png")
    commands.fit(tmp_path / "run", {"data.root": "photos", "trainer.max_steps": 1, "preview": None})
    cosmos("sample", "run", "--steps=1")
    assert Image.open("sample-0.png").size == (8, 8)
    assert "this model trained on images only" in refusal(capsys, "sample", "run", "--image=photos/a.png")
    cosmos("sample", "run", "--steps=1", "--image=photos/a.png", "--num_frames=3")
    assert len(decode_all("sample-0.mp4")) == 3
    cosmos("sample", "run", "--steps=1", "--out=still.mp4")
    assert "still.mp4 will have one frame" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--prompt_file", "--negative_prompt", "--image"])
def test_a_second_input_is_not_dropped(run, capsys, option):
    assert f"{option} is given twice" in refusal(capsys, "sample", run, option, "a", option, "b")
