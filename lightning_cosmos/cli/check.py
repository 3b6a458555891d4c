"""`cosmos check`: what training will use from a folder, and what it will skip."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from lightning_cosmos.cli.check_episodes import report_episodes
from lightning_cosmos.cli.check_output import print_report, print_warnings, sheet_format, write_sheet
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.data.episodes.formats import holds_episodes, open_dataset
from lightning_cosmos.data.episodes.records import Columns, EpisodeDataset
from lightning_cosmos.data.folders.advice import by_remedy, caption_sources, warnings_about
from lightning_cosmos.data.folders.bucket_report import BucketReport, BucketRow, Landing
from lightning_cosmos.data.folders.contact_sheet import MAX_FILES, draw_contact_sheet
from lightning_cosmos.data.folders.index import Entry, FolderIndex, bad_embeddings, scan
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.errors import require

_JSON_FIELDS = ("path", "kind", "frames", "width", "height", "caption")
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
    parser = PlainParser(
        "check", "Say which files or episodes training will use, and why not others. Exits with 1 if none."
    )
    parser.add_argument("folder", metavar="DIR", nargs="?", default=None, help="a local folder, or an s3:// URL")
    parser.add_argument("--data.root", dest="root", metavar="DIR", action=_ForFit, help="the same")
    about = "check as `cosmos fit` would with this config; its other options may follow"
    parser.add_argument("-c", "--config", metavar="NAME_OR_FILE", action=_ForFit, help=about)
    for name, (flag, kind, value, about) in _DATA_OPTIONS.items():
        parser.add_argument(flag, f"--data.{name}", dest=name, type=kind, metavar=value, action=_ForFit, help=about)
    for name in Columns._fields:
        about = f"of robot episodes: the features to use as the {name}, in order"
        parser.add_argument(f"--data.{name}", dest=name, metavar="'[A,B]'", action=_ForFit, help=about)
    parser.add_argument("--json", action="store_true", help="print every file or episode as JSON")
    parser.add_argument(
        "--sheet", metavar="FILE", help=f"draw up to {MAX_FILES} files, or some episodes, in a .png or .jpg"
    )
    flags = dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("-"))
    has_config = bool({"-c", "--config"} & set(flags))
    for flag in (flag for flag in flags if "bucket" in flag or "folder_weights" in flag):
        require(has_config, f"{flag} needs the config that you train with: cosmos check DIR --config NAME {flag} ...")
    for flag in flags if has_config else ():
        with suppress(argparse.ArgumentError):  # one of ours
            parser.add_argument(flag, dest="other", action=_ForFit, help=argparse.SUPPRESS)
    unset = dict.fromkeys([*_DATA_OPTIONS, *Columns._fields, "root", "config", "sheet"])
    parser.set_defaults(**{**unset, "num_frames": 1, "json": False, "for_fit": []})
    return parser.parse_args(argv)


def _names(text: str | None) -> list[str] | None:
    """A list as `cosmos fit` takes it, with or without its brackets."""
    if text is None or text == "null":
        return None
    return [name.strip(" '\"") for name in text.strip(" []").split(",") if name.strip()]


def _check_episodes(folder: str, given: argparse.Namespace) -> int:
    for option in (word.partition("=")[0] for word in given.for_fit):
        is_for_clips = option.removeprefix("--data.") in _DATA_OPTIONS
        require(not is_for_clips, f"{option} is for clips, but {folder} holds robot episodes. Leave it out.")
    dataset = open_dataset(
        folder, Columns(*(_names(getattr(given, name)) for name in Columns._fields)), for_report=True
    )
    return report_episodes(dataset, as_json=given.json, sheet=given.sheet)


def _scan_plainly(folder: str, given: argparse.Namespace) -> tuple[FolderIndex, list[str], BucketReport]:
    size = (given.height, given.width)
    require(size == (None, None) or min(side or 0 for side in size) > 0, "Give both --height and --width, above 0.")
    choice = CaptionChoice(given.caption_file, given.caption_column, given.file_column)
    index = scan(folder, num_frames=given.num_frames, fps=given.fps, choice=choice)
    return index, warnings_about(index, size if given.height else None, given.fps), BucketReport()


def _scan_as_fit(given: argparse.Namespace) -> tuple[FolderIndex, list[str], BucketReport] | EpisodeDataset:
    from lightning_cosmos.runs.jobs import check_run  # only a config needs torch

    with redirect_stdout(sys.stderr):  # what a model says while it is built would spoil --json
        return check_run(given.for_fit + ([] if given.folder is None else [f"--data.root={given.folder}"]))


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    if arguments.sheet is not None:
        sheet_format(arguments.sheet)  # before the long work
    if arguments.config is not None:
        if isinstance(found := _scan_as_fit(arguments), EpisodeDataset):
            return report_episodes(found, as_json=arguments.json, sheet=arguments.sheet)
        return _report_files(*found, arguments)
    folder = arguments.root if arguments.folder is None else arguments.folder
    require(folder is not None, "A folder is required: cosmos check DIR")
    if any(getattr(arguments, name) is not None for name in Columns._fields) or holds_episodes(folder):
        return _check_episodes(folder, arguments)
    return _report_files(*_scan_plainly(folder, arguments), arguments)


def _report_files(index: FolderIndex, warnings: list[str], buckets: BucketReport, arguments: argparse.Namespace) -> int:
    if arguments.json:
        usable = [{field: getattr(entry, field) for field in _JSON_FIELDS} for entry in index.usable]
        for file in usable if buckets.rows else ():
            file |= buckets.files[file["path"]]._asdict()
        report = {"usable": usable, "skipped": [file._asdict() for file in index.skipped]}
        report |= {"unread": [file._asdict() for file in index.unread]} if index.unread else {}
        report |= {"buckets": [row._asdict() for row in buckets.rows]} if buckets.rows else {}
        print(json.dumps(report, indent=1))
    else:
        print_report(_report(index, buckets))
    print_warnings(warnings + [f"{path}: {reason}" for path, reason in bad_embeddings(index)])
    if arguments.sheet is not None and index.usable:
        write_sheet(draw_contact_sheet(index), arguments.sheet)
    return 0 if index.usable else 1


def _report(index: FolderIndex, buckets: BucketReport) -> list[str]:
    lines = []
    if index.usable:
        listed = index.usable[:_LISTED_FILES]
        path_width = min(max(len(entry.path) for entry in listed), 48)
        lines.append("Usable:")
        lines += [f"  {each.path:{path_width}}  {_describe(each, buckets.files.get(each.path))}" for each in listed]
        if len(index.usable) > len(listed):
            lines.append(f"  ... and {len(index.usable) - len(listed):,} more (--json lists all)")
    lines += ["Skipped:"] * bool(index.skipped)
    for group in by_remedy(index.skipped):
        lines += [f"  {path}: {reason}" for path, reason in group[:_LISTED_FILES]]
        if len(group) > _LISTED_FILES:
            lines.append(f"  ... and {len(group) - _LISTED_FILES:,} more like these (--json lists all)")
    lines += _bucket_table(buckets.rows) if buckets.rows else []
    lines += [f"Captions found: {caption_sources(index)}"] * bool(index.sources)
    kinds = Counter(entry.kind for entry in index.usable)
    captioned = sum(bool(entry.caption) for entry in index.usable)
    embedded = sum(bool(entry.embedding) for entry in index.usable)
    lines.append(
        f"{len(index.usable):,} usable (clips: {kinds['video']:,}, images: {kinds['image']:,}, "
        f"with a caption: {captioned:,}, with an embedding: {embedded:,}), {len(index.skipped):,} skipped"
    )
    return lines


def _bucket_table(rows: Sequence[BucketRow]) -> list[str]:
    line = "  {:15} {:>7} {:>6} {:>6} {:>10} {:>11} {:>9}".format
    lines = ["Buckets (width x height x frames):"]
    lines.append(line("bucket", "files", "batch", "steps", "mean crop", "worst crop", "enlarged"))
    for row in rows:
        shares = (f"{share:.1%}" for share in (row.share, row.mean_cropped, row.most_cropped))
        lines.append(line(row.name, f"{row.files:,}", row.batch_size, *shares, f"{row.enlarged:,}"))
    return lines


def _describe(entry: Entry, landing: Landing | None) -> str:
    length = f"{entry.frames} frames, {entry.fps:.5g} fps" if entry.kind == "video" else "image"
    caption = entry.caption[:_CAPTION_CHARACTERS] + "..." * (len(entry.caption) > _CAPTION_CHARACTERS)
    bucket = f"-> {landing.bucket:13} {landing.cropped:3.0%} cropped  " if landing else ""
    return f"{entry.width:>4}x{entry.height:<4}  {length:24}  {bucket}{caption or '(no caption)'}"
