import csv
import io
import json
import shutil
from xml.etree import ElementTree

import pytest
from PIL import Image

from lightning_cosmos import storage
from lightning_cosmos.cli.main import main
from lightning_cosmos.errors import InputError
from lightning_cosmos.loggers import load_metrics, plot_runs
from lightning_cosmos.loggers.rows import encode
from tests.commands import column, fit, run_python

CURVES = {
    "Training loss": "train/loss",
    "Video loss": "train/video_loss",
    "Image loss": "train/image_loss",
    "Validation loss": "val/loss",
    "Gradient norm": "clip_grad_norm/global",
    "Learning rate": "optim/lr_0",
    "Seconds per iteration": "timer/iter_speed",
}
STEP_TIME = "Step time by phase (median)"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("plot") / "trained"
    loggers = [
        {"class_path": f"lightning.pytorch.loggers.{kind}", "init_args": {"save_dir": str(run), "name": kind}}
        for kind in ("TensorBoardLogger", "CSVLogger")
    ]
    fit(run, {"trainer.logger": loggers, "trainer.max_steps": 12, "preview": None})
    return run


def write_run(folder, values):
    rows = [{"global_step": step, **row} for step, row in values.items()]
    storage.write_bytes(storage.join(folder, "metrics.jsonl"), encode(rows))
    return folder


def losses(folder, *values):
    return write_run(folder, {step: {"train/loss": value} for step, value in enumerate(values, 1)})


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes}


def curves(axes):
    return [dict(line.get_xydata().tolist()) for line in axes.lines]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_every_panel_shows_what_the_run_logged(trained):
    shown = panels(plot_runs(trained))
    assert shown.keys() == {*CURVES, STEP_TIME}
    for title, key in CURVES.items():
        assert curves(shown[title]) == [column(trained, key)]
    assert all(bar.get_width() > 0 for bar in shown[STEP_TIME].patches)


def test_tensorboard_and_csv_get_the_same_metrics(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = {
        (row["global_step"], key): value
        for row in load_metrics(trained)
        for key, value in row.items()
        if key not in ("global_step", "created_at")
    }
    assert {key for _, key in expected} >= set(CURVES.values())
    with open(trained / "CSVLogger/version_0/metrics.csv") as file:
        rows = [(int(row.pop("step")), row) for row in csv.DictReader(file)]
    assert {(step, key): float(text) for step, row in rows for key, text in row.items() if text} == expected
    events = EventAccumulator(str(trained / "TensorBoardLogger/version_0")).Reload()
    tags = set(events.Tags()["scalars"]) - {"hp_metric"}  # Lightning's placeholder
    in_tensorboard = {(event.step, tag): event.value for tag in tags for event in events.Scalars(tag)}
    assert in_tensorboard == pytest.approx(expected, rel=1e-6)


def test_the_command_writes_each_format(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["plot", str(trained)]) == 0
    assert capsys.readouterr() == ("Wrote curves.png\n", "")
    with Image.open("curves.png") as picture:
        assert (0, 0x72, 0xB2) in {colour for _, colour in picture.convert("RGB").getcolors(1 << 24)}
    assert main(["plot", str(trained / "metrics.jsonl"), "--out", "new/curves.PDF"]) == 0
    assert (tmp_path / "new/curves.PDF").read_bytes().startswith(b"%PDF")


def test_runs_keep_their_colour_whichever_keys_they_lack(tmp_path):
    first = losses(tmp_path / "a/run", 3, 2)
    second = write_run(tmp_path / "b/run", {5: {"train/loss": 1, "memory/max_active_gib": 7.5}})
    starting = write_run(tmp_path / "starting", {})
    figure = plot_runs(first, second, starting, f"{first}/")
    assert legend(figure) == ["a/run", "b/run", "starting (no curves yet)"]
    loss, memory = figure.axes
    assert curves(loss) == [{1: 3, 2: 2}, {5: 1}] and curves(memory) == [{5: 7.5}]
    colours = [handle.get_color() for handle in figure.legends[0].legend_handles]
    assert [line.get_color() for line in (*loss.lines, *memory.lines)] == [colours[0], colours[1], colours[1]]
    assert colours[0] != colours[1]
    assert memory.lines[0].get_marker() == "o"  # a line through one point is invisible


def test_step_time_is_not_skewed_by_compilation(tmp_path):
    forward = {1: 60.0, 2: 0.01, 3: 0.01}
    run = write_run(tmp_path, {step: {"timer/forward": s, "timer/backward": 0.03} for step, s in forward.items()})
    axes = panels(plot_runs(run))[STEP_TIME]
    bars = {label.get_text(): bar.get_width() for label, bar in zip(axes.get_yticklabels(), axes.patches, strict=True)}
    assert bars == pytest.approx({"data": 0, "forward": 10, "backward": 30, "optimizer": 0})
    assert [text.get_text() for text in axes.texts] == ["0%", "25%", "75%", "0%"]


def test_unstable_windows_are_marked_even_with_no_finite_loss(tmp_path):
    calm = {"train/loss": 1, "train/unstable_count": 0, "train/img_unstable_count": 0}
    bad = {"train/unstable_count": 2, "train/video_unstable_count": 2}
    figure = plot_runs(write_run(tmp_path, {10: calm, 20: bad, 30: {**calm, "clip_grad_norm/nonfinite_steps": 1}}))
    marks = {title: axes.collections[-1].get_offsets()[:, 0].tolist() for title, axes in panels(figure).items()}
    assert marks == {"Training loss": [20], "Video loss": [20], "Gradient norm": [30]}
    assert "NaN" in legend(figure)[-1]


def test_a_long_run_is_smoothed_without_hiding_spikes(tmp_path):
    axes = plot_runs(losses(tmp_path, *[1] * 500, 100, *[1] * 499)).axes[0]
    raw, smooth = curves(axes)
    assert raw[501] == 100 and 1 < smooth[501] < 20 and smooth[1] == smooth[1000] == 1
    assert axes.get_yscale() == "log"


@pytest.mark.filterwarnings("error")
def test_odd_values_and_a_torn_line_are_passed_over(tmp_path):
    losses(tmp_path, -1, None, "text", [1, 2], 1e308, 0, 50)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"global_step": 8, "train/loss": NaN}\n{"global_step": 9, "train/lo')
    figure = plot_runs(tmp_path)
    assert curves(figure.axes[0]) == [{1: -1, 6: 0, 7: 50}] and figure.axes[0].get_yscale() == "linear"
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_live_run_on_s3(bucket):
    run = losses(f"{bucket}/live", 3, 2)
    newest = json.dumps({"global_step": 3, "train/loss": 1}).encode()
    storage.write_bytes(f"{run}/metrics.jsonl.parts/1.jsonl", newest)
    assert curves(plot_runs(run).axes[0]) == [{1: 3, 2: 2, 3: 1}]
    assert main(["plot", run, "--out", f"{run}/curves.png"]) == 0
    assert Image.open(io.BytesIO(storage.read_bytes(f"{run}/curves.png"))).format == "PNG"


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path):
    names = ["$5 or $\\broken{", "_hidden", "<script>&amp;", "запуск", "实验", "[a]*?"]
    runs = [str(losses(tmp_path / name, 1, 2)) for name in [*names, "bell\a"]]
    for suffix in ("png", "svg"):
        assert main(["plot", *runs, "--out", str(tmp_path / f"out.{suffix}"), "--traceback"]) == 0
    texts = {element.text for element in ElementTree.parse(tmp_path / "out.svg").findall(".//{*}text")}
    assert texts >= {*names, "bell\\x07"}


def test_other_fonts_fill_in_and_what_none_has_is_reported(tmp_path, monkeypatch, caplog):
    from matplotlib import font_manager, get_data_path

    bundled = [font for font in font_manager.fontManager.ttflist if font.fname.startswith(get_data_path())]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    figure = plot_runs(losses(tmp_path / "run-\N{SCRIPT SMALL G}-\N{WATCH}-实", 1))
    assert len(figure.legends[0].get_texts()[0].get_fontfamily()) > 1
    assert "no installed font has 实," in caplog.text


def test_many_long_names_fit_in_the_figure(tmp_path):
    figure = plot_runs(*(losses(tmp_path / f"{'sweep-lr-' * 20}{number}", 1, number) for number in range(12)))
    figure.draw_without_rendering()
    assert len(set(legend(figure))) == len({(line.get_color(), line.get_ls()) for line in figure.axes[0].lines}) == 12
    box = figure.legends[0].get_window_extent()
    assert box.x1 <= figure.bbox.x1 and box.y0 >= figure.axes[0].bbox.y1


def test_mistakes_get_one_line(trained, tmp_path, capsys):
    (tmp_path / "starting").mkdir()
    shutil.copy(trained / "config.yaml", tmp_path / "starting")
    (tmp_path / "taken.png").mkdir()
    mistakes = {
        "There is no run at": [tmp_path / "missing"],
        "There are no curves": [tmp_path / "starting"],
        "--out must end in .png": [trained, "--out", tmp_path / "curves.txt"],
        "Choose another --out": [trained, "--out", tmp_path / "taken.png"],
        "Cannot read nosuchstore://REDACTED@host/run": ["nosuchstore://me:password@host/run"],
    }
    for message, arguments in mistakes.items():
        assert main(["plot", *map(str, arguments)]) != 0
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1
    with pytest.raises(InputError, match="one or more run folders"):
        plot_runs()


def test_imports_wait_until_they_are_needed(tmp_path):
    script = f"""
import contextlib, sys
from lightning_cosmos.cli.main import main
with contextlib.suppress(SystemExit):
    main(["plot", "--help"])
assert not {{"torch", "matplotlib", "numpy"}} & sys.modules.keys()
import lightning.pytorch
before = set(sys.modules)
from lightning_cosmos.loggers import plot_runs
assert not [name for name in sys.modules.keys() - before if "matplotlib" in name]
plot_runs({str(losses(tmp_path, 1))!r})._repr_png_()
assert "matplotlib.pyplot" not in sys.modules.keys() - before
"""
    assert "usage: cosmos plot" in run_python("-c", script)
