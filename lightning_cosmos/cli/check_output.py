"""What the reports of `cosmos check` share: printing, and writing the contact sheet."""

import sys
from collections.abc import Iterable

from PIL import Image

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, explained, printable, require
from lightning_cosmos.media.writing import OUTPUT_MARK, noted

_SHEET_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}


def print_report(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(printable(f"Warning: {warning}"), file=sys.stderr)


def sheet_format(path: str) -> str:
    suffix = path.rpartition(".")[2].lower()
    require(suffix in _SHEET_FORMATS, f"--sheet must end in .png or .jpg, not {path!r}")
    return _SHEET_FORMATS[suffix]


def write_sheet(sheet: Image.Image, path: str) -> None:
    with explained(InputError, f"cannot write {path}", "choose another --sheet"), storage.open_atomic(path) as file:
        sheet.save(file, sheet_format(path), **noted(OUTPUT_MARK))
    print(printable(f"Contact sheet: {path}"), file=sys.stderr)
