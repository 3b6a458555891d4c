"""`cosmos check`: what training will use from a folder, and what it will skip."""

import argparse
import json
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.data.folders.advice import by_remedy, caption_sources, warnings_about
from lightning_cosmos.data.folders.contact_sheet import MAX_FILES, draw_contact_sheet
from lightning_cosmos.data.folders.index import Entry, FolderIndex, bad_embeddings, scan
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.errors import InputError, explained, printable, require
from lightning_cosmos.media.writing import OUTPUT_MARK, noted

_JSON_FIELDS = ("path", "kind", "frames", "width", "height", "caption")
_SHEET_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_LISTED_FILES = 50
_CAPTION_CHARACTERS = 60
# The options of FolderDataModule that need no config: the short flag, the type, the value's name and the help.
_DATA_OPTIONS: dict[str, tuple[str, type, str, str]] = {
    "num_frames": ("--frames", int, "N", "skip clips with fewer frames than this"),
    "fps": ("--fps", float, "F", "count frames after resampling to this rate"),
    "height": ("--height", int, "H", "with --width, warn if the crop to this size loses much"),
    "width": ("--width", int, "W", "see --height"),
    "caption_file": ("--caption_file", str, "FILE", "the table of captions, or a pattern such as captions/NAME.json"),
    "caption_column": ("--caption_column", str, "NAME", "the column or JSON key that holds the caption"),
    "file_column": ("--file_column", str, "NAME", "the column that names the clip or image"),
}


class _ForFit(argparse.Action):
    """Keeps the value, and also the option as `cosmos fit` spells it, in its place among the others."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        setattr(namespace, self.dest, value)
        namespace.for_fit.append(f"{self.option_strings[-1]}={value}")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = PlainParser("check", "Say which files training will use, and why not the others. Exits with 1 if none.")
    parser.add_argument("folder", metavar="DIR", nargs="?", default=None, help="a local folder, or an s3:// URL")
    parser.add_argument("--data.root", dest="root", metavar="DIR", action=_ForFit, help="the same")
    about = "check as `cosmos fit` would with this config; its other options may follow"
    parser.add_argument("-c", "--config", metavar="NAME_OR_FILE", action=_ForFit, help=about)
    for name, (flag, kind, value, about) in _DATA_OPTIONS.items():
        parser.add_argument(flag, f"--data.{name}", dest=name, type=kind, metavar=value, action=_ForFit, help=about)
    parser.add_argument("--json", action="store_true", help="print every file as JSON")
    parser.add_argument("--sheet", metavar="FILE", help=f"draw up to {MAX_FILES} of the files in a .png or .jpg")
    flags = dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("-"))
    for flag in flags if {"-c", "--config"} & set(flags) else ():
        with suppress(argparse.ArgumentError):  # one of ours
            parser.add_argument(flag, dest="other", action=_ForFit, help=argparse.SUPPRESS)
    unset = dict.fromkeys([*_DATA_OPTIONS, "root", "config", "sheet"])
    parser.set_defaults(**{**unset, "num_frames": 1, "json": False, "for_fit": []})
    return parser.parse_args(argv)


def _scan_plainly(given: argparse.Namespace) -> tuple[FolderIndex, list[str]]:
    folder, size = given.root if given.folder is None else given.folder, (given.height, given.width)
    require(folder is not None, "A folder is required: cosmos check DIR")
    require(size == (None, None) or min(side or 0 for side in size) > 0, "Give both --height and --width, above 0.")
    choice = CaptionChoice(given.caption_file, given.caption_column, given.file_column)
    index = scan(folder, num_frames=given.num_frames, fps=given.fps, choice=choice)
    return index, warnings_about(index, size if given.height else None, given.fps)


def _scan_as_fit(given: argparse.Namespace) -> tuple[FolderIndex, list[str]]:
    from lightning_cosmos.runs.jobs import check_run  # only a config needs torch

    return check_run(given.for_fit + ([] if given.folder is None else [f"--data.root={given.folder}"]))


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    sheet_format = _SHEET_FORMATS.get((arguments.sheet or "").rpartition(".")[2].lower())
    require(arguments.sheet is None or sheet_format, f"--sheet must end in .png or .jpg, not {arguments.sheet!r}")

    index, warnings = _scan_plainly(arguments) if arguments.config is None else _scan_as_fit(arguments)
    if arguments.json:
        usable = [{field: getattr(entry, field) for field in _JSON_FIELDS} for entry in index.usable]
        report = {"usable": usable, "skipped": [file._asdict() for file in index.skipped]}
        report |= {"unread": [file._asdict() for file in index.unread]} if index.unread else {}
        print(json.dumps(report, indent=1))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(map(printable, _report(index))).encode(encoding, "backslashreplace").decode(encoding))
    for warning in warnings + [f"{path}: {reason}" for path, reason in bad_embeddings(index)]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    if sheet_format and index.usable:
        sheet = draw_contact_sheet(index)
        unwritable = explained(InputError, f"cannot write {arguments.sheet}", "choose another --sheet")
        with unwritable, storage.open_atomic(arguments.sheet) as file:
            sheet.save(file, sheet_format, **noted(OUTPUT_MARK))
        print(printable(f"Contact sheet: {arguments.sheet}"), file=sys.stderr)
    return 0 if index.usable else 1


def _report(index: FolderIndex) -> list[str]:
    lines = []
    if index.usable:
        listed = index.usable[:_LISTED_FILES]
        path_width = min(max(len(entry.path) for entry in listed), 48)
        lines += ["Usable:", *(f"  {entry.path:{path_width}}  {_describe(entry)}" for entry in listed)]
        if len(index.usable) > len(listed):
            lines.append(f"  ... and {len(index.usable) - len(listed):,} more (--json lists all)")
    lines += ["Skipped:"] * bool(index.skipped)
    for group in by_remedy(index.skipped):
        lines += [f"  {path}: {reason}" for path, reason in group[:_LISTED_FILES]]
        if len(group) > _LISTED_FILES:
            lines.append(f"  ... and {len(group) - _LISTED_FILES:,} more like these (--json lists all)")
    lines += [f"Captions found: {caption_sources(index)}"] * bool(index.sources)
    kinds = Counter(entry.kind for entry in index.usable)
    captioned = sum(bool(entry.caption) for entry in index.usable)
    embedded = sum(bool(entry.embedding) for entry in index.usable)
    lines.append(
        f"{len(index.usable):,} usable (clips: {kinds['video']:,}, images: {kinds['image']:,}, "
        f"with a caption: {captioned:,}, with an embedding: {embedded:,}), {len(index.skipped):,} skipped"
    )
    return lines


def _describe(entry: Entry) -> str:
    length = f"{entry.frames} frames, {entry.fps:.5g} fps" if entry.kind == "video" else "image"
    caption = entry.caption[:_CAPTION_CHARACTERS] + "..." * (len(entry.caption) > _CAPTION_CHARACTERS)
    return f"{entry.width:>4}x{entry.height:<4}  {length:24}  {caption or '(no caption)'}"
