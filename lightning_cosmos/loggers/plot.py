"""The curves of one or more runs, as one figure."""

import io
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_cosmos import storage
from lightning_cosmos.errors import RunError, explained, log, printable, require
from lightning_cosmos.loggers.rows import STEP, TRAIN_FILE, Row, load_metrics
from lightning_cosmos.media.writing import OUTPUT_MARK

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6f4e9c", "#444444")
_DASHES = ("-", "--", ":", "-.")
_INK, _FAINT_INK, _RULE, _ALARM = "#222222", "#666666", "#e4e4e4", "#d62728"
_FONT = "DejaVu Sans"  # comes with matplotlib
_PANEL_INCHES = (3.7, 2.7)
_MAX_NAME_LENGTH = 60
_MAX_DOTTED_POINTS = 12
_MAX_UNSMOOTHED_POINTS = 200
_MAX_VALUE = 1e100  # axis limits overflow well before floats do


class _Panel(NamedTuple):
    title: str
    keys: tuple[str, ...]
    unstable_key: str | None = None
    noisy: bool = False  # smoothed when long, and on a log scale when wide; the others start at zero


_PHASES = {
    "timer/dataloader_train": "data",
    "timer/forward": "forward",
    "timer/backward": "backward",
    "timer/optimizer_step": "optimizer",
}
_STEP_TIME = _Panel("Step time by phase (median)", tuple(_PHASES))
_PANELS = (
    _Panel("Training loss", ("train/loss",), "train/unstable_count", noisy=True),
    _Panel("Video loss", ("train/video_loss",), "train/video_unstable_count", noisy=True),
    _Panel("Image loss", ("train/image_loss",), "train/img_unstable_count", noisy=True),
    _Panel("Validation loss", ("val/loss",), "val/unstable_count", noisy=True),
    _Panel("Gradient norm", ("clip_grad_norm/global",), "clip_grad_norm/nonfinite_steps", noisy=True),
    _Panel("Learning rate", ("optim/lr_0",)),
    _Panel("Seconds per iteration", ("timer/iter_speed",)),
    _STEP_TIME,
    _Panel("Peak GPU memory (GiB)", ("memory/max_active_gib",)),
)


class _Run(NamedTuple):
    name: str
    rows: list[Row]
    style: dict[str, Any]

    def series(self, key: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `key` is a finite number, and its values."""
        points = [(row[STEP], row.get(key or "")) for row in self.rows]
        points = [(step, value) for step, value in points if isinstance(value, int | float) and abs(value) < _MAX_VALUE]
        steps, values = np.array(points, dtype=float).reshape(-1, 2).T
        return steps, values

    def unstable_steps(self, panel: _Panel) -> np.ndarray:
        steps, counts = self.series(panel.unstable_key)
        return steps[counts > 0]

    def shows_in(self, panel: _Panel) -> bool:
        return any(self.series(key)[0].size for key in panel.keys) or bool(self.unstable_steps(panel).size)


def plot_runs(*runs: storage.Location) -> Figure:
    """Losses, gradient norm, learning rate, speed and memory, with a colour for each run and unstable windows marked.

    A run is a folder that holds `metrics.jsonl`; it may be live, or on S3. Panels that no run has are left out.

    Example::

        plot_runs("runs/before", "runs/after").savefig("comparison.png")
    """
    require(runs, "There is nothing to plot. Give one or more run folders.")
    require(not isinstance(runs[0], list | tuple), "Give the runs one by one: plot_runs(*runs).")
    folders = list(dict.fromkeys(storage.normalize(run).removesuffix(f"/{TRAIN_FILE}") for run in runs))
    loaded = [
        _Run(name, _read(folder), {"color": _COLOURS[n % len(_COLOURS)], "linestyle": _DASHES[n // len(_COLOURS) % 4]})
        for n, (name, folder) in enumerate(zip(_short_names(folders), folders, strict=True))
    ]
    panels = [panel for panel in _PANELS if any(run.shows_in(panel) for run in loaded)]
    require(
        panels,
        f"There are no curves in {', '.join(storage.redact(folders))} yet. Give the folder that holds "
        f"{TRAIN_FILE}, once its run has logged with callbacks such as LossRecord.",
    )

    columns = 4 if len(panels) in (7, 8) else 2 if len(panels) <= 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = Figure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), dpi=110, facecolor="white")
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    all_steps = [row[STEP] for run in loaded for row in run.rows]
    margin = max(0.02 * (max(all_steps) - min(all_steps)), 0.5)
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        _decorate(axes, panel.title)
        if panel is _STEP_TIME:
            _draw_phases(axes, [run for run in loaded if run.shows_in(panel)])
        else:
            _draw_curves(axes, panel, loaded)
            axes.set_xlim(min(all_steps) - margin, max(all_steps) + margin)
    _add_legend(figure, loaded, panels)
    # A notebook knows how to show a Figure only after pyplot has been set up.
    figure._repr_png_ = partial(encode_figure, figure, "png")  # type: ignore[attr-defined]
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    output = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():  # text stays text
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # said once already
        figure.savefig(output, format=file_format, metadata={"Comment": OUTPUT_MARK} if file_format == "png" else None)
    return output.getvalue()


def _read(folder: str) -> list[Row]:
    with explained(RunError, f"Cannot read {storage.redact(folder)}", "Check the address and credentials."):
        return load_metrics(folder)


def _short_names(folders: Sequence[str]) -> list[str]:
    """For each folder, the fewest trailing parts that no other one ends in."""
    paths = [storage.redact(folder).split("/") for folder in folders]
    names = []
    for path in paths:
        endings = (path[-depth:] for depth in range(1, len(path)))
        unique = next((end for end in endings if sum(other[-len(end) :] == end for other in paths) == 1), path)
        name, half = printable("/".join(unique)), _MAX_NAME_LENGTH // 2
        names.append(name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}…{name[-half:]}")
    return names


def _decorate(axes: Axes, title: str) -> None:
    axes.set_facecolor("white")
    axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold", color=_INK, pad=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT_INK)
    axes.tick_params(which="both", labelsize=8.5, colors=_FAINT_INK, left=False)
    axes.set_axisbelow(True)


def _draw_curves(axes: Axes, panel: _Panel, runs: Sequence[_Run]) -> None:
    drawn = []
    for run in runs:
        steps, values = run.series(panel.keys[0])
        drawn.append(values)
        if panel.noisy and len(values) > _MAX_UNSMOOTHED_POINTS:
            axes.plot(steps, values, color=run.style["color"], linewidth=0.6, alpha=0.25)
            values = _running_mean(values, reach=len(values) // _MAX_UNSMOOTHED_POINTS + 1)
        if len(values):
            dot = "o" if len(values) <= _MAX_DOTTED_POINTS else None
            axes.plot(steps, values, linewidth=1.6, marker=dot, markersize=3.5, **run.style)
        if (unstable := run.unstable_steps(panel)).size:
            top_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.vlines(unstable, 0, 1, color=run.style["color"], linewidth=0.8, alpha=0.4, **top_edge)
            axes.scatter(unstable, np.ones_like(unstable), 28, _ALARM, marker="x", **top_edge)

    values = np.concatenate(drawn)
    if not panel.noisy:
        axes.set_ylim(0, 1.1 * values.max() or 1)
    elif values.size and 0 < 6 * values.min() < values.max():
        axes.set_yscale("log")
        if values.max() < 300 * values.min():
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=(1, 2, 2.5, 5, 10), min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("iteration", fontsize=8.5, color=_FAINT_INK)
    axes.grid(axis="y", color=_RULE)


def _running_mean(values: np.ndarray, reach: int) -> np.ndarray:
    window = np.ones(2 * reach + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")


def _draw_phases(axes: Axes, runs: Sequence[_Run]) -> None:
    thickness = 0.7 / len(runs)
    for number, run in enumerate(runs):
        # Medians, because the first window includes compilation.
        milliseconds = [1000 * np.median(values) if (values := run.series(key)[1]).size else 0.0 for key in _PHASES]
        places = np.arange(len(_PHASES)) + (number - (len(runs) - 1) / 2) * thickness
        bars = axes.barh(places, milliseconds, 0.9 * thickness, color=run.style["color"])
        if len(runs) <= 3 and (total := sum(milliseconds)):
            axes.bar_label(bars, [f"{part / total:.0%}" for part in milliseconds], padding=3, size=8, color=_FAINT_INK)
    axes.set_yticks(range(len(_PHASES)), list(_PHASES.values()))
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("milliseconds", fontsize=8.5, color=_FAINT_INK)
    axes.grid(axis="x", color=_RULE)


def _add_legend(figure: Figure, runs: Sequence[_Run], panels: Sequence[_Panel]) -> None:
    handles = [Line2D([], [], linewidth=2.5, **run.style) for run in runs]
    labels = [run.name if any(map(run.shows_in, panels)) else f"{run.name} (no curves yet)" for run in runs]
    if any(run.unstable_steps(panel).size for run in runs for panel in panels):
        handles.append(Line2D([], [], color=_ALARM, marker="x", linestyle=""))
        labels.append("NaN or inf in this window")
    width, height = figure.get_size_inches()
    columns = max(1, int(width / (0.7 + 0.1 * max(map(len, labels)))))
    figure.set_size_inches(width, height + 0.15 + 0.25 * math.ceil(len(labels) / columns))
    # The labels are set afterwards, because matplotlib drops those that start with an underscore.
    legend = figure.legend(handles, ["run"] * len(labels), loc="outside upper left", ncols=columns, frameon=False)
    fonts = _fonts_for("".join(labels))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False, fontfamily=fonts, fontsize=11, color=_INK)


def _fonts_for(text: str) -> list[str]:
    """Our font, and installed ones for the characters that it lacks."""
    families, missing = [], set(map(ord, text))
    installed = sorted({font.name for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name})
    for family in (_FONT, *installed):
        if not missing:
            break
        file = font_manager.findfont(font_manager.FontProperties(family=[family]))
        try:
            covered = missing & font_manager.get_font(file).get_charmap().keys()
        except (OSError, RuntimeError):  # a font that FreeType cannot open
            continue
        if covered:
            families.append(family)
            missing -= covered
    if missing:
        lacking = "".join(map(chr, sorted(missing)))
        log.warning(f"no installed font has {lacking}, so boxes stand in. Install one that does, or write an .svg.")
    return families or [_FONT]
