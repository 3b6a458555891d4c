"""`cosmos evaluate` on small runs on real footage."""

import base64
import io
import json
import os
import shutil
import signal
from html.parser import HTMLParser

import av
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_cosmos import build
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import FolderDataModule
from lightning_cosmos.evaluation.tables import as_text
from lightning_cosmos.media.frames import read_frames
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.runs import evaluate_runs, export_run, load_module
from tests.commands import column, fit, options
from tests.evaluation.conftest import CAPTION
from tests.evaluation.test_scores import as_clip, scikit_scores
from tests.post_training import refusal

QUICK = {"samples": 3, "steps": 2, "features": None}
SETTINGS = {
    "data.num_frames": 6,  # all of a clip
    "data.val_fraction": 0.25,
    "data.val_seed": 0,
    "model.val_noise_levels": 3,
    "model.optimizer.lr": 0.01,
    "validation.every_n": 100,
    "preview": None,
}


def train(run, clips, changes):
    fit(run, {**SETTINGS, "data.root": clips, "trainer.max_steps": 1, **changes})
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory, clips, dino):
    changes = {"trainer.max_steps": 60, "checkpoint.every_n": 10, "checkpoint.keep": 9}
    return train(tmp_path_factory.mktemp("run"), clips, changes | {"evaluation": QUICK | {"features": dino}})


@pytest.fixture(scope="module")
def ranked(run, dino):
    early, middle = (run / f"checkpoints/iter_0000000{step}.ckpt" for step in (10, 30))
    return evaluate_runs(middle, early, run, run, out=run / "page.html", **QUICK | {"features": dino})


def test_it_ranks_an_early_a_middle_and_a_late_checkpoint(ranked):
    middle, early, late, _ = ranked
    assert [each["iteration"] for each in (early, middle, late)] == [10, 30, 60]
    assert early["val_loss"] > middle["val_loss"] > late["val_loss"] and early["psnr"] < middle["psnr"] < late["psnr"]
    verdicts = [gaps["val_loss"]["verdict"] for gaps in (*early["against"], *late["against"])]
    assert verdicts == ["worse", "better", "better"]
    assert "the best first: C ≈ D < A < B" in as_text(ranked)


def test_a_run_against_itself_is_a_tie(ranked):
    gaps = ranked[3]["against"][2]
    assert list(gaps) == ["val_loss", "psnr", "ssim", "dino_frechet", "dino_kernel"]
    assert all(gap == {"difference": 0, "low": 0, "high": 0, "verdict": "within noise"} for gap in gaps.values())


def test_the_interval_is_that_of_a_paired_t_test_over_the_held_out_files(run, ranked):
    assert list(ranked[0]["by_file"]) == (run / "held_out.txt").read_text().splitlines() and not ranked[0]["notes"]
    middle, late = ([scores["val_loss"] for scores in ranked[place]["by_file"].values()] for place in (0, 2))
    gap = ranked[2]["against"][0]["val_loss"]
    assert (gap["low"], gap["high"]) == pytest.approx(stats.ttest_rel(late, middle).confidence_interval(), rel=1e-4)


def test_training_logs_the_same_scores(run, ranked):
    late = ranked[2]
    for name in ("val_loss", "psnr", "ssim", "repeat_psnr", "dino_frechet", "dino_kernel", "psnr_stderr"):
        assert column(run, f"eval/{name}")[60] == pytest.approx(late[name], rel=1e-5)
    logged = [column(run, f"val/loss{end}")[60] for end in ("", "_stderr", "_level_1", "_level_2", "_level_3")]
    by_level = [level["val_loss"] for level in late["by_noise_level"]]
    assert logged == pytest.approx([late["val_loss"], late["val_loss_stderr"], *by_level], rel=1e-5)
    assert sorted(page.name for page in run.glob("evaluations/*")) == ["iter_000000000.html", "iter_000000060.html"]


def test_scores_are_scikit_images_for_what_generate_makes_of_the_first_frames(run, clips):
    (result,) = evaluate_runs(run, **QUICK, given_frames=2)
    data = FolderDataModule(clips, num_frames=6, height=8, width=8, val_fraction=0.25, val_seed=0)
    data.setup()
    module, batches = load_module(run), {batch["sample_path"][0]: batch for batch in data.val_dataloader()}
    generated = {file: scores for file, scores in result["by_file"].items() if "psnr" in scores}
    assert len(generated) == 3
    for file, scores in generated.items():
        truth, batch = read_frames(clips / file, range(6), (8, 8)), batches[file]
        sampling = {"steps": 2, "guidance": None, "seed": batch["sample_seed"][0]}
        made = module.generate(batch["ai_caption"], given=as_clip(truth[:2])[None], **sampling)[0].permute(1, 2, 3, 0)
        repeating = {f"repeat_{k}": v for k, v in scikit_scores(truth[[1] * 4], truth[2:]).items()}
        expected = scikit_scores(made[2:].numpy(), truth[2:]) | repeating
        assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_has_its_videos_inside_and_captions_and_names_as_text(run, ranked):
    page = Page(run / "page.html")
    assert page.tags.isdisjoint({"script", "b", "i"})
    assert sum(text.startswith(CAPTION) for text in page.texts) == 3 and set(ranked[0]["by_file"]) < set(page.texts)
    videos = [base64.b64decode(source.removeprefix("data:video/mp4;base64,")) for source in page.sources]
    assert len(videos) == 3 * 5 and [len(set(videos[n : n + 5])) for n in (0, 5, 10)] == [4] * 3
    with av.open(io.BytesIO(videos[1])) as container:
        assert len(list(container.decode(video=0))) == 6


def test_a_base_scores_the_same_under_any_training_seed(run, clips, tmp_path):
    start = {"model.pretrained": export_run(run, tmp_path / "base"), "model.lora.rank": 2, "data.val_seed": None}
    tuned = [train(tmp_path / str(n), clips, start | {"seed_everything": n, "data.batch_size": n}) for n in (1, 2)]
    assert column(tuned[0], "val/loss")[0] != column(tuned[1], "val/loss")[0]
    first, one, two = evaluate_runs(*tuned, base=True, **QUICK)
    second, _ = evaluate_runs(tuned[1], base=True, **QUICK)
    (origin,) = evaluate_runs(run, **QUICK)
    of_config = options(tmp_path / "none", SETTINGS | start | {"data.root": clips, "data.seed": 3})
    overrides = {key: value for key, value in of_config.items() if key.startswith(("data.", "model."))}
    (untrained,) = evaluate_runs(config="quickstart", overrides=overrides, **QUICK)
    for name in ("val_loss", "psnr", "ssim"):
        assert [each[name] for each in (first, second, untrained)] == pytest.approx([origin[name]] * 3, rel=1e-5)
    assert first["weights"] == "base" and one["val_loss"] != first["val_loss"]
    assert (first["options"], two["options"]) == ({}, {"seed_everything": 2, "data.batch_size": 2})
    assert not (tmp_path / "none").exists()


def test_the_command_prints_only_json_and_gives_the_rest_without_the_feature_model(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    command = ["evaluate", str(run), "--samples=3", "--steps", "1", "--features", str(tmp_path / "gone")]
    assert main([*command, "--json", "--no-ema"]) == 0
    (result,) = json.loads(capsys.readouterr().out)
    assert (result["run"], result["weights"], result["dino_frechet"]) == (str(run), "plain", None)
    assert result["psnr"] > 0 and result["val_loss"] != pytest.approx(column(run, "val/loss")[60])
    assert main(command) == 0
    assert "There are no feature distances. Cannot load" in (table := capsys.readouterr().out)
    assert "repeating the last frame" in table
    assert sorted(path.name for path in tmp_path.iterdir()) == ["evaluation-0.html", "evaluation-1.html"]


def test_moved_data_keeps_its_held_out_files_and_other_data_is_scored_whole(run, clips, ranked, tmp_path):
    moved, lone = shutil.copytree(clips, tmp_path / "moved"), shutil.copy(ranked[2]["checkpoint"], tmp_path / "a.ckpt")
    (result,) = evaluate_runs(lone, overrides={"data.root": moved}, samples=0)
    assert result["val_loss"] == pytest.approx(ranked[2]["val_loss"], rel=1e-5) and result["psnr"] is None
    for file in moved.glob("*.txt"):
        file.write_text("other footage")
    (result,) = evaluate_runs(run, overrides={"data.root": moved}, samples=0)
    assert (result["files"], result["notes"]) == (24, [])
    own = FolderDataModule(moved, num_frames=6, height=8, width=8)
    assert evaluate_runs(run, data=own, samples=0)[0]["val_loss"] == pytest.approx(result["val_loss"], rel=1e-5)
    assert own.trainer is None and own.val_fraction == 0.05


def test_files_that_a_run_trained_on_are_left_out_or_named(run, clips, tmp_path):
    fewer = train(tmp_path / "fewer", clips, {"data.val_fraction": 0.15})
    none = train(tmp_path / "none", clips, {"data.val_fraction": 0.0})
    results = evaluate_runs(run, fewer, none, samples=0)
    assert list(results[0]["by_file"]) == (fewer / "held_out.txt").read_text().splitlines()
    (note,) = results[0]["notes"]
    assert note.startswith(f"{none} did not hold out 3 of these files")


class Regularised(DiffusionModule):
    def loss(self, batch):
        outputs = super().loss(batch)
        return outputs | {"loss": outputs["loss"] + 7}


@pytest.mark.parametrize(
    "change",
    [{"model.objective.shift": 5.0}, {"model.conditioning.frame_dropout": 0.05}, {"model": f"{__name__}.Regularised"}],
    ids=["levels", "conditioning", "subclass"],
)
def test_losses_that_measure_different_things_are_not_compared(run, clips, tmp_path, change):
    other = train(tmp_path, clips, change)
    _, result = results = evaluate_runs(run, other, **QUICK)
    assert result["val_loss"] == pytest.approx(column(other, "val/loss")[1], rel=1e-5)
    assert result["against"][0]["val_loss"]["verdict"] == "not comparable" and result["against"][0]["psnr"]["high"] < 0
    assert "cannot all be compared" in as_text(results) and "the best first" not in as_text(results)


def test_a_diverged_model_gets_no_loss_and_no_verdict(run, ranked, tmp_path):
    checkpoint = torch.load(ranked[2]["checkpoint"], weights_only=True)
    checkpoint["ema_state_dict"]["net.proj_out.weight"].fill_(np.nan)
    torch.save(checkpoint, tmp_path / "nan.ckpt")
    _, result = results = evaluate_runs(run, tmp_path / "nan.ckpt", **QUICK)
    assert result["val_loss"] is None and result["against"][0]["val_loss"]["verdict"] == "not finite"
    assert "not finite" in as_text(json.loads(json.dumps(results, allow_nan=False)))


def test_a_signal_cuts_the_callback_short_and_training_goes_on_as_without_it(run, clips, tmp_path):
    def stop_in_the_sampler(net, inputs):
        if trainer.global_step == 2 and len(inputs[0]) == 1 and not net.training:
            calls.append(os.kill(os.getpid(), signal.SIGTERM))

    evaluation = QUICK | {"every_n": 2, "steps": 3, "guidance": 0}
    changes = {"validation.every_n": 1, "evaluation": evaluation, "trainer.max_steps": 4, "data.root": clips}
    calls, (trainer, model, data) = [], build("quickstart", options(tmp_path, SETTINGS | changes))
    model.net.register_forward_pre_hook(stop_in_the_sampler)
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(model, datamodule=data)
    assert len(calls) == 1 and list(column(tmp_path, "eval/psnr")) == [0]
    train(tmp_path, clips, changes)
    assert list(column(tmp_path, "eval/psnr")) == [0, 2, 4]
    assert len(losses := column(tmp_path, "train/loss")) == 2 and losses.items() < column(run, "train/loss").items()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "Say what to evaluate"),
        ("RUN/gone", "There is no checkpoint"),
        ("RUN --base", "has no base"),
        ("--config quickstart", "starts from random weights"),
        ("RUN --out a.txt", "end it in .html"),
        ("RUN --samples -1", "use 0 or more"),
        ("RUN --noise_levels 0", "use 1 or more"),
        ("RUN --data.rot x", "data.root"),
        ("RUN --data.root", "needs a value"),
        ("RUN --data.root RUN/gone", "gone"),
        ("RUN --model.lora.rank 2", "cannot change here"),
        ("RUN " * 27, "limit of 26"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(capsys, "evaluate", *arguments.replace("RUN", str(run)).split())
    assert not list(tmp_path.iterdir())
