"""What a data folder holds. Each file is read once, and the findings are kept in the user's cache."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.captions import read_caption
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.folders.layout import Layout
from lightning_cosmos.data.folders.listing import Skipped, list_files
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.data.folders.outputs import is_marked, without_outputs
from lightning_cosmos.data.folders.pairing import CaptionFile, Pairing
from lightning_cosmos.data.folders.records import Reader, Record, current_records, load_cache, reading_pool, save_cache
from lightning_cosmos.data.folders.tables import read_table
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.media.frames import Kind, content_digest, probe_source, resampled_length
from lightning_cosmos.storage.reading import Source, UnreadableFile

_CHECKED_EMBEDDINGS = 8
_USUAL = CaptionChoice()


class Entry(NamedTuple):
    path: str  # relative to the root
    kind: Kind
    frames: int
    width: int
    height: int
    fps: float
    caption: str
    embedding: str | None  # relative to the root
    digest: str  # of the content, so the same for a copy anywhere
    embedding_stamp: str  # changes when the embedding file does


@dataclass(frozen=True)
class FolderIndex:
    root: str
    usable: list[Entry]
    skipped: list[Skipped]
    unread: list[Skipped] = field(default_factory=list)  # caption files and tables that gave no caption
    notes: list[Skipped] = field(default_factory=list)  # on those that gave one, which may be the wrong one
    sources: dict[str, int] = field(default_factory=dict)  # the number of captions from each pattern and table


def scan(
    root: storage.Location, *, num_frames: int = 1, fps: float | None = None, choice: CaptionChoice = _USUAL
) -> FolderIndex:
    """Find the images, and the clips that have `num_frames` frames at `fps`. The lists are sorted by path."""
    require(os.fspath(root), "the data folder is an empty string; give its path")
    require(num_frames >= 1, f"the number of frames must be at least 1, not {num_frames}")
    require(fps is None or 0 < fps < math.inf, f"fps must be a positive number, not {fps}")
    root = storage.normalize(root)
    listing, unlisted = list_files(root)
    stamps, outputs, suspects = without_outputs(root, listing)
    found = _saved_or_fresh(root, stamps, suspects, choice)
    usable, skipped = [], found.skipped + unlisted + outputs
    remedy = "put mp4, mov, mkv, webm, avi, png or jpg files there, and unpack any archives"
    require(found.usable or skipped, f"no clips or images in {root}; {remedy}")
    for entry in found.usable:
        if entry.kind == "image" or resampled_length(entry, fps) >= num_frames:
            usable.append(entry)
        else:
            skipped.append(too_short(entry, num_frames, fps, "lower --data.num_frames"))
    return replace(found, usable=usable, skipped=sorted(skipped))


def too_short(entry: Entry, needed: int, fps: float | None, remedy: str) -> Skipped:
    frames = f"{(length := resampled_length(entry, fps))} frames"
    if length != entry.frames:
        frames += f" at {fps:g} fps (the file has {entry.frames} at {entry.fps:.5g} fps)"
        remedy += ", raise --data.fps" * (entry.frames > length)
    return Skipped(entry.path, f"too short: {frames}, and {needed} are needed; {remedy} or use a longer clip")


def bad_embeddings(index: FolderIndex) -> list[Skipped]:
    """Only the first few are read: each can take 200 MB, and a folder's embeddings come from one script."""
    problems = []
    for path in [entry.embedding for entry in index.usable if entry.embedding][:_CHECKED_EMBEDDINGS]:
        try:
            read_embedding(storage.join(index.root, path))
        except UnreadableFile as error:
            problems.append(Skipped(path, str(error)))
    return problems


def _saved_or_fresh(root: str, stamps: dict[str, str], suspects: list[str], choice: CaptionChoice) -> FolderIndex:
    """An unchanged listing reuses the whole result. Otherwise each unchanged file reuses its record."""
    choice, table_stamp = _with_table_found(root, stamps, choice)
    inputs = [*stamps, *stamps.values(), *suspects, repr(choice), table_stamp]
    digest_of_all = hashlib.sha256(os.fsencode("\0".join(inputs))).hexdigest()
    if saved := load_cache(root, "entries", digest_of_all):
        lists: Any = {name: list(map(Skipped._make, saved[name])) for name in ("skipped", "unread", "notes")}
        return FolderIndex(root, list(map(Entry._make, saved["usable"])), sources=saved["sources"], **lists)

    layout = Layout(stamps, choice.caption_file)
    candidates = {path: layout.caption_files(path) for path in layout.media}
    caption_files = {file: None for files in candidates.values() for file in files}
    readers: dict[str, Reader] = dict.fromkeys(layout.media, _read_media)
    readers |= dict.fromkeys(caption_files, partial(_read_caption, choice.caption_column))
    # What is read from a JSON file depends on the chosen key.
    keyed = {
        file: f"{stamps[file]} {choice.caption_column}" for file in caption_files if names.extension(file) == "json"
    }
    records = current_records(root, readers, stamps | keyed)

    wanted = layout.tables(caption_files)
    if choice.caption_file and table_stamp:
        wanted.setdefault(choice.caption_file, [])
    with reading_pool(root) as pool:
        places = [f"{root}/{path}" if path in stamps else path for path in wanted]
        tables = list(pool.map(read_table, places, wanted, [choice] * len(wanted), wanted.values()))
    read = {
        file: CaptionFile("", problem=r[1]) if (r := records[file])[1] else CaptionFile(*r[2:])
        for file in caption_files
    }
    pairing = Pairing(root, layout, candidates, read, tables, choice)

    entries, skipped = _entries(layout, pairing, records, stamps, set(suspects))
    unread = list(map(Skipped._make, pairing.unread.items()))
    found = FolderIndex(root, entries, skipped, unread, pairing.notes, dict(pairing.sources))
    if entries and all(record[0] for record in records.values()) and not any(table.is_malformed for table in tables):
        save_cache(root, "entries", vars(found), digest_of_all)
    return found


def _with_table_found(root: str, stamps: Mapping[str, str], choice: CaptionChoice) -> tuple[CaptionChoice, str]:
    """A chosen table by its path in the folder, or by its whole path if it lies outside; and its stamp."""
    if not (table := choice.caption_file) or (names.NAME in table and table not in stamps):
        return choice, ""
    table = table if table in stamps else storage.normalize(table).removeprefix(f"{root}/")
    if table in stamps:
        return choice._replace(caption_file=table), stamps[table]
    try:
        with Source(choice.caption_file) as source:
            return choice._replace(caption_file=source.location), source.stamp
    except UnreadableFile as error:
        remedy = f"Give a table's path in {root}, or a pattern such as captions/NAME.json."
        raise InputError(f"--data.caption_file {choice.caption_file}: {error}. {remedy}") from error


def _entries(
    layout: Layout, pairing: Pairing, records: Mapping[str, Record], stamps: Mapping[str, str], suspects: set[str]
) -> tuple[list[Entry], list[Skipped]]:
    entries, skipped, generated = [], layout.skipped + pairing.missing, set()
    for path in layout.media:
        if problem := records[path][1] or pairing.rejected.get(path):
            skipped.append(Skipped(path, problem))
            continue
        kind, frames, width, height, fps, digest, marked = records[path][2:]
        caption, embedding = pairing.captions[path], layout.embedding_file(path)
        stamp = stamps[embedding] if embedding else ""
        entries.append(Entry(path, kind, frames, width, height, fps, caption, embedding, digest, stamp))
        if (marked or path in suspects) and not caption and not embedding:
            generated.add(path)
    if len(generated) == len(entries):  # a folder of nothing else was made on purpose
        return entries, skipped
    reason = "in a run folder, or written by `cosmos sample`, `plot` or `check`; to train on it, give it a caption"
    return [entry for entry in entries if entry.path not in generated], skipped + [
        Skipped(p, reason) for p in generated
    ]


def _read_media(location: str) -> Record:
    with Source(location) as source:
        info = probe_source(source)
        return [info.kind, info.frames, info.width, info.height, info.fps, content_digest(source), is_marked(source)]


def _read_caption(column: str | None, location: str) -> Record:
    notes: list[str] = []
    return [read_caption(location, notes.append, column), notes]
