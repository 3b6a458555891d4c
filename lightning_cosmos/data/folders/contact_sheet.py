"""One picture of a dataset, to spot sideways clips and mismatched captions by eye."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_cosmos import storage
from lightning_cosmos.data.folders.index import Entry, FolderIndex
from lightning_cosmos.errors import printable
from lightning_cosmos.media.frames import read_frames
from lightning_cosmos.storage.reading import UnreadableFile

MAX_FILES = 48

_COLUMNS = 3
_FRAME_HEIGHT, _FRAME_WIDTH = 112, 160
_MARGIN, _LINE_HEIGHT = 8, 16
_TILE_WIDTH, _TILE_HEIGHT = 3 * _FRAME_WIDTH + 2 * _MARGIN, _FRAME_HEIGHT + 2 * (_MARGIN + _LINE_HEIGHT)
_BACKGROUND = (32, 32, 32)


def draw_contact_sheet(index: FolderIndex) -> Image.Image:
    """Files from all over the index, each with its name, its caption and its first, middle and last frames."""
    from matplotlib import get_data_path

    font = ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", 12)  # Pillow's own has no accents
    count = min(len(index.usable), MAX_FILES)
    size = (min(count, _COLUMNS) * _TILE_WIDTH, math.ceil(count / _COLUMNS) * _TILE_HEIGHT)
    sheet = Image.new("RGB", size, _BACKGROUND)
    for place, position in enumerate(np.linspace(0, len(index.usable) - 1, count).round().astype(int)):
        tile = _draw_tile(index.root, index.usable[position], font)
        sheet.paste(tile, (place % _COLUMNS * _TILE_WIDTH + _MARGIN, place // _COLUMNS * _TILE_HEIGHT + _MARGIN))
    return sheet


def _draw_tile(root: str, entry: Entry, font: ImageFont.FreeTypeFont) -> Image.Image:
    tile = Image.new("RGB", (_TILE_WIDTH - 2 * _MARGIN, _TILE_HEIGHT - _MARGIN), _BACKGROUND)
    draw = ImageDraw.Draw(tile)
    scale = min(_FRAME_HEIGHT / entry.height, (_FRAME_WIDTH - 2) / entry.width)
    size = (max(round(entry.height * scale), 1), max(round(entry.width * scale), 1))
    try:
        frames = read_frames(storage.join(root, entry.path), sorted({0, entry.frames // 2, entry.frames - 1}), size)
        for place, frame in enumerate(frames):
            tile.paste(Image.fromarray(frame), (place * _FRAME_WIDTH, 0))
    except UnreadableFile as error:
        draw.text((0, 0), printable(str(error)), "salmon", font)
    draw.text((0, _FRAME_HEIGHT + 2), printable(entry.path[-70:]), "white", font)
    draw.text((0, _FRAME_HEIGHT + 2 + _LINE_HEIGHT), printable(entry.caption[:120]) or "(no caption)", "silver", font)
    return tile
