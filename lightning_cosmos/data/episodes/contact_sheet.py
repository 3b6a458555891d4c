"""One picture of a robot dataset, to spot flipped cameras, wrong tasks and odd actions by eye."""

import warnings

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from lightning_cosmos.data.episodes.records import Episode, EpisodeDataset
from lightning_cosmos.errors import printable
from lightning_cosmos.storage.reading import UnreadableFile

_MOST_EPISODES, _MOST_CAMERAS = 8, 6
_PICTURE_SIDE = 160  # pixels, at 100 an inch
_OUTCOMES = {None: "", True: ", success", False: ", no success"}


def draw_episode_sheet(dataset: EpisodeDataset) -> Image.Image:
    """A row for each of a few episodes: every camera's first, middle and last pictures, then the actions."""
    count, cameras = min(len(dataset.episodes), _MOST_EPISODES), list(dataset.cameras)[:_MOST_CAMERAS]
    figure = Figure((3 * _PICTURE_SIDE / 100 * len(cameras) + 6, 2.3 * count), dpi=100, layout="constrained")
    rows = figure.subfigures(count, squeeze=False)[:, 0]
    for row, position in zip(rows, np.linspace(0, len(dataset.episodes) - 1, count).round().astype(int), strict=True):
        episode = dataset.episodes[position]
        title = f"{episode.name[-70:]}{_OUTCOMES[episode.success]}: {episode.task[:100] or '(no task)'}"
        row.suptitle(printable(title), x=0.005, ha="left", size=10, parse_math=False)
        panels = row.subplots(1, len(cameras) + 1, squeeze=False)[0]
        for axes, camera in zip(panels, [*cameras, None], strict=True):
            try:
                if camera is None:
                    _plot_actions(axes, dataset, episode)
                else:
                    _show_pictures(axes, dataset, episode, camera)
            except UnreadableFile as error:
                axes.text(0, 0.5, printable(str(error))[-80:], color="red", size=7, parse_math=False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a task may be in any script
        canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _show_pictures(axes: Axes, dataset: EpisodeDataset, episode: Episode, camera: str) -> None:
    axes.set_axis_off()
    axes.set_title(printable(camera[-60:]), size=8, parse_math=False)
    pictures = dataset.pictures(episode, camera, [0, episode.frames // 2, episode.frames - 1])
    strip = Image.fromarray(np.hstack(list(pictures)))
    strip.thumbnail((3 * _PICTURE_SIDE, _PICTURE_SIDE))
    axes.imshow(strip)


def _plot_actions(axes: Axes, dataset: EpisodeDataset, episode: Episode) -> None:
    low, high = dataset.action_summary.min, dataset.action_summary.max
    axes.set_title("actions that vary, scaled from their range to ±1" if len(low) else "no actions chosen", size=8)
    axes.tick_params(labelsize=7)
    if (moving := high > low).any():
        actions = dataset.steps(episode).actions[:, moving]
        axes.plot(2 * (actions - low[moving]) / (high - low)[moving] - 1, linewidth=0.8)
