import shutil

import pytest

from lightning_cosmos.cli.main import main
from lightning_cosmos.data.folders.index import scan
from tests.commands import fit
from tests.data.folders.test_index import captions, fill
from tests.media.clips import numbered, write_clip


@pytest.mark.parametrize("run", ["runs/first", "."])
def test_nothing_that_the_commands_write_becomes_data(tmp_path, monkeypatch, capsys, run):
    write_clip(tmp_path / "kite.mp4", numbered(9))
    monkeypatch.chdir(fill(tmp_path, {"kite.txt": "a kite"}))
    options = {"data.root": ".", "preview.every_n": 1, "preview.steps": 1, "trainer.max_steps": 1}
    fit(tmp_path / run, options)
    assert list(tmp_path.glob(f"{run}/samples/*.gif"))
    for out in ("sample-0.mp4", "mine.mp4", "out/mine.gif", "mine.png"):
        assert main(["sample", run, "--steps=1", f"--out={out}"]) == 0
    assert main(["plot", run, "--out=loss.png"]) == main(["export", run, "exported"]) == 0
    assert main(["check", ".", "--sheet=sheet.png"]) == main(["check", ".", "--sheet=sheet.jpg"]) == 0
    assert main(["prepare", f"--config={run}/config.yaml", "--data.cache=cache"]) == 0
    capsys.readouterr()
    fit(tmp_path / run, options | {"trainer.max_steps": 2})
    printed = capsys.readouterr()
    assert "1 clip and 0 images to train on" in printed.out and "the output of a training run" in printed.err
    assert "is not read" not in printed.err and "has changed" not in printed.err
    assert captions(fill(tmp_path, {"mine.mp4.txt": "kept"})) == {"kite.mp4": "a kite", "mine.mp4": "kept"}
    (tmp_path / "only").mkdir()
    shutil.copy("mine.mp4", "only")
    assert captions("only") == {"mine.mp4": ""}


def test_the_output_of_other_runs_is_known_by_its_names(tmp_path):
    outputs = ["x/samples/iter_000000500.gif", "lightning_logs/version_0/a.png", "wandb/run-20260101_1-a/files/a.gif"]
    outputs += ["old/shapes-4x4/images/4.png", "old/mine.png", "sample-3.mp4", "curves.png"]
    data = ["samples/a.png", "iter_1.png", "robot/a.png", "wandb/logo.png"]
    configs = {"old/config.yaml": "class_path: lightning_cosmos.modules.DiffusionModule", "robot/config.yaml": "arm: 1"}
    found = scan(fill(tmp_path, {**dict.fromkeys(outputs + data), **configs, "robot/metrics.jsonl": "{}"}))
    assert [entry.path for entry in found.usable] == sorted(data)
    places = ["curves.png", "lightning_logs/", "old/", "old/mine.png", "sample-3.mp4", "wandb/", "x/samples/iter_*"]
    assert [path for path, _ in found.skipped] == places
    assert list(captions(tmp_path / "old/shapes-4x4")) == ["images/4.png"]


@pytest.mark.parametrize("run", ["", "part/"])
def test_a_run_inside_a_folder_of_data_leaves_that_data_in(tmp_path, run):
    own = {"config.yaml": "lightning_cosmos", "metrics.jsonl": "{}", "metrics.eval.jsonl": "{}", "held_out.txt": "a"}
    files = {**own, "samples/iter_000000001.gif": None, "a.png": None, "a.txt": "a kite"}
    found = scan(fill(tmp_path, {run + name: content for name, content in files.items()}))
    assert [(entry.path, entry.caption) for entry in found.usable] == [(f"{run}a.png", "a kite")] and not found.unread
