"""One HTML file that needs no other: the tables, and each clip's truth beside what each model made of it."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from torch import Tensor

from lightning_cosmos.errors import printable
from lightning_cosmos.evaluation import tables
from lightning_cosmos.evaluation.comparison import SCORES, Result
from lightning_cosmos.evaluation.scorecard import Scorecard, Shown
from lightning_cosmos.media.writing import encode_media

_SMALLEST_SIDE = 128  # an mp4 keeps one colour for four pixels, which would smear a tiny clip
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Evaluation</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 2em }
p { margin: .2em 0; overflow-wrap: anywhere }
table { border-collapse: collapse; margin: 1.5em 0; font-variant-numeric: tabular-nums }
th, td { padding: .15em 1.5em .15em 0; text-align: left; white-space: pre-wrap }
th { border-bottom: 1px solid gray }
h3 { margin: 1.5em 0 0; font-size: 1em }
.clips { display: flex; gap: .5em; overflow-x: auto }
figure { margin: .4em 0; flex: 1 1 0; min-width: 160px; max-width: 640px }
video, img { display: block; width: 100%; max-height: 70vh; object-fit: contain }
</style>
</head>
<body>
<h1>Evaluation</h1>"""


def encoded(clip: Tensor, fps: float) -> bytes:
    """A uint8 clip (3, T, H, W) as an mp4, or one frame as a PNG."""
    zoom = -(-_SMALLEST_SIDE // min(clip.shape[2:]))
    frames = clip.cpu().expand(3, -1, -1, -1).repeat_interleave(zoom, 2).repeat_interleave(zoom, 3).permute(1, 2, 3, 0)
    return encode_media(frames.numpy(), ".mp4" if len(frames) > 1 else ".png", fps)


def page(results: Sequence[Result], cards: Sequence[Scorecard]) -> bytes:
    parts = [_HEAD, *(_text("p", line) for line in tables.legend(results)), *map(_table, tables.summary(results))]
    parts += [_text("p", line) for line in tables.conclusions(results)]
    if cards[0].shown:
        parts.append("<h2>Samples</h2>")
    for row in zip(*(card.shown for card in cards), strict=False):
        parts += _side_by_side(row, results)
    if of_files := [table for name in SCORES if (table := tables.by_file(results, name)).rows]:
        parts += ["<h2>By file</h2>", *map(_table, of_files)]
    return "\n".join([*parts, "</body>", "</html>", ""]).encode()


def _text(tag: str, text: str) -> str:
    """The one way in for words, which may be a user's captions and paths."""
    return f"<{tag}>{escape(text)}</{tag}>"


def _table(table: tables.Table) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(_text(tag, cell) for cell in cells)}</tr>"

    return "\n".join(["<table>", line("th", table.head), *(line("td", row) for row in table.rows), "</table>"])


def _side_by_side(row: Sequence[Shown], results: Sequence[Result]) -> list[str]:
    first = row[0]
    figures = [_figure(first.truth, first.is_video, "Truth")]
    for letter, result, shown in zip(tables.letters(results), results, row, strict=True):
        psnr = result["by_file"][first.file].get("psnr")
        figures.append(_figure(shown.generated, shown.is_video, letter if psnr is None else f"{letter}: {psnr:.1f} dB"))
    caption = first.caption.encode(errors="backslashreplace").decode()  # a lone surrogate has no UTF-8
    return [_text("h3", printable(first.file)), _text("p", caption), '<div class="clips">', *figures, "</div>"]


def _figure(data: bytes, is_video: bool, label: str) -> str:
    source = f"data:{'video/mp4' if is_video else 'image/png'};base64,{base64.b64encode(data).decode()}"
    video = f'<video autoplay loop muted playsinline controls src="{source}"></video>'
    picture = f'<img alt="" src="{source}">'
    return f"<figure>{video if is_video else picture}{_text('figcaption', label)}</figure>"
