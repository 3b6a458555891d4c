import pytest
import torch
from PIL import Image

from benchmarks import score_shapes
from benchmarks.score_shapes import SCENES, judge, prediction_errors, unseen_clips
from lightning_cosmos.data.folders.shapes import BACKGROUND, write_world
from lightning_cosmos.media.frames import read_frames
from lightning_cosmos.modules import DiffusionModule
from tests.commands import fit

EMPTY_C111 = torch.tensor(BACKGROUND, dtype=torch.uint8).view(3, 1, 1, 1)


@pytest.fixture(scope="module", params=[(4, 16, 16), (8, 32, 32)], ids=str)
def clips(request):
    return unseen_clips(SCENES, *request.param)


def score(clips, scenes=SCENES):
    return sum(judge(clip, scene).correct for clip, scene in zip(clips, scenes, strict=True)) / len(clips)


def with_second_frame(clips, frame):
    changed = clips.clone()
    changed[:, :, 1:2] = frame
    return changed


def noise_like(clips):
    return torch.randint(256, clips.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def scattered(clips):
    order = torch.randperm(clips[0, 0, 0].numel(), generator=torch.Generator().manual_seed(0))
    return clips.flatten(3)[..., order].reshape(clips.shape)


SPOILED = {
    "reversed": lambda clips: clips.flip(2),
    "static": lambda clips: clips[:, :, :1].expand_as(clips),
    "recoloured": lambda clips: clips.roll(1, dims=1),
    "white": lambda clips: clips.amax(1, keepdim=True).expand_as(clips),
    "blank": lambda clips: EMPTY_C111.expand_as(clips),
    "noise": noise_like,
    "turned": lambda clips: clips.transpose(3, 4),
    "blinks": lambda clips: with_second_frame(clips, EMPTY_C111),
    "flickers": lambda clips: with_second_frame(clips, clips[:, :, 1:2].roll(1, dims=1)),
    "jumps back": lambda clips: with_second_frame(clips, clips[:, :, -1:]),
}


def test_true_clips_match_their_own_caption_and_no_other(clips):
    for clip, own in zip(clips, SCENES, strict=True):
        matched = {(scene.colour, scene.direction) for scene in SCENES if judge(clip, scene).correct}
        assert matched == {(own.colour, own.direction)}
    assert score(clips) == 1


@pytest.mark.parametrize("name", SPOILED)
def test_spoiled_clips_score_nothing(clips, name):
    assert score(SPOILED[name](clips)) == 0


def test_scattered_pixels_are_no_shape(clips):
    assert not any(judge(clip, scene).present for clip, scene in zip(scattered(clips), SCENES, strict=True))


def test_error_counts_only_the_frames_after_the_given_ones(clips):
    error, repeat_error = prediction_errors(with_second_frame(clips, 0), clips)
    assert error == 0 < repeat_error
    assert prediction_errors(clips[:, :, 1:2].expand_as(clips), clips) == pytest.approx((repeat_error, repeat_error))


def test_unseen_clips_differ_from_the_training_world_only_by_their_seed(tmp_path, monkeypatch):
    write_world(str(tmp_path), 1, 4)
    trained_on = torch.tensor(read_frames(tmp_path / "videos/0.mp4", range(4), (16, 16))).permute(3, 0, 1, 2)
    assert (tmp_path / "metas/0.txt").read_text().strip() == SCENES[0].caption
    assert not torch.equal(unseen_clips(SCENES[:1], 4, 16, 16)[0], trained_on)
    monkeypatch.setattr(score_shapes, "UNSEEN_SEED", 0)
    assert torch.equal(unseen_clips(SCENES[:1], 4, 16, 16)[0], trained_on)


def test_an_untrained_run_fails_and_a_perfect_model_passes(tmp_path, capsys, monkeypatch):
    run, gif = tmp_path / "run", tmp_path / "grid.gif"
    fit(run, {"trainer.max_steps": 2, "data.height": 16, "data.width": 16, "preview": None})
    score_shapes.main([str(run), "--samples=4", "--steps=2"])
    assert "text-to-video: 0.0%" in capsys.readouterr().out

    truth = dict(zip((scene.caption for scene in SCENES), unseen_clips(SCENES, 3, 16, 16), strict=True))
    seeds = set()

    def perfect(self, captions, *, given, seed, **options):
        seeds.add(seed)
        clips = torch.stack([truth[caption] for caption in captions])
        assert given is None or torch.equal(given, clips[:, :, :2])
        return clips

    monkeypatch.setattr(DiffusionModule, "generate", perfect)
    monkeypatch.setattr(score_shapes, "BATCH_SIZE", 12)
    score_shapes.main([str(run), "--samples=32", f"--gif={gif}"])
    output = capsys.readouterr().out
    assert "text-to-video: 100.0%" in output and "video2world: 0.000" in output
    assert len(seeds) == 3  # no batch repeats another's noise
    with Image.open(gif) as grid:
        assert grid.n_frames == 3 and grid.width == grid.height


@pytest.mark.parametrize(
    ("option", "message"),
    [("--samples=0", "1 or more"), ("--gif=a.png", "ends in .gif"), ("--steps=2", "no checkpoint")],
)
def test_mistakes_are_explained(tmp_path, option, message):
    with pytest.raises(SystemExit, match=message):
        score_shapes.main([str(tmp_path), option])
