"""`cosmos check`: what training will use from a folder, and what it will skip."""

import json
import sys
from collections import Counter

from lightning_cosmos import storage
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.data.folders.contact_sheet import MAX_FILES, draw_contact_sheet
from lightning_cosmos.data.folders.index import Entry, FolderIndex, bad_embeddings, scan
from lightning_cosmos.errors import InputError, explained, printable, require

_JSON_FIELDS = ("path", "kind", "frames", "width", "height", "caption")
_SHEET_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_LISTED_FILES = 50
_CAPTION_CHARACTERS = 60


def main(argv: list[str]) -> int:
    parser = PlainParser("check", "Say which files training will use, and why not the others. Exits with 1 if none.")
    parser.add_argument("folder", metavar="DIR", help="a local folder or a URL such as s3://bucket/clips")
    parser.add_argument("--frames", type=int, default=1, metavar="N", help="skip clips with fewer frames than this")
    parser.add_argument("--fps", type=float, metavar="F", help="count frames after resampling to this rate")
    parser.add_argument("--json", action="store_true", help="print every file as JSON")
    parser.add_argument("--sheet", metavar="FILE", help=f"draw up to {MAX_FILES} of the files in a .png or .jpg")
    parser.set_defaults(fps=None, json=False, sheet=None)
    arguments = parser.parse_args(argv)
    sheet_format = _SHEET_FORMATS.get((arguments.sheet or "").rpartition(".")[2].lower())
    require(arguments.sheet is None or sheet_format, f"--sheet must end in .png or .jpg, not {arguments.sheet!r}")

    index = scan(arguments.folder, num_frames=arguments.frames, fps=arguments.fps)
    if arguments.json:
        usable = [{field: getattr(entry, field) for field in _JSON_FIELDS} for entry in index.usable]
        print(json.dumps({"usable": usable, "skipped": [skipped._asdict() for skipped in index.skipped]}, indent=1))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n".join(map(printable, _report(index))).encode(encoding, "backslashreplace").decode(encoding))
    for path, reason in bad_embeddings(index):
        print(printable(f"Warning: {path}: {reason}"), file=sys.stderr)
    if sheet_format and index.usable:
        sheet = draw_contact_sheet(index)
        unwritable = explained(InputError, f"cannot write {arguments.sheet}", "choose another --sheet")
        with unwritable, storage.open_atomic(arguments.sheet) as file:
            sheet.save(file, sheet_format)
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
    if index.skipped:
        lines += ["Skipped:", *(f"  {path}: {reason}" for path, reason in index.skipped)]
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
