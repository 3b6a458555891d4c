"""What a data folder holds. Each file is read once, and the findings are kept in the user's cache."""

import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.data.folders.captions import read_caption
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.folders.layout import Layout
from lightning_cosmos.data.folders.listing import Skipped, list_files
from lightning_cosmos.errors import InputError, log, printable, require
from lightning_cosmos.media.frames import Kind, content_digest, probe_source, resampled_length
from lightning_cosmos.storage.reading import Source, UnavailableFile, UnreadableFile

FORMAT_VERSION = 3
_REMOTE_THREADS = 16
_REMOTE_PAUSES = (0.5, 2.0)  # seconds before each further try
_FILES_PER_ROUND = 512
_PROGRESS_SECONDS = 10
_CHECKED_EMBEDDINGS = 8

# A file's stamp, why it cannot be used ("" if it can), and then what was read from it.
Record = list[Any]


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


def scan(root: storage.Location, *, num_frames: int = 1, fps: float | None = None) -> FolderIndex:
    """Find the images, and the clips that have `num_frames` frames at `fps`. Both lists are sorted by path."""
    require(os.fspath(root), "the data folder is an empty string; give its path")
    require(num_frames >= 1, f"the number of frames must be at least 1, not {num_frames}")
    require(fps is None or 0 < fps < math.inf, f"fps must be a positive number, not {fps}")
    root = storage.normalize(root)
    stamps, unlisted = list_files(root)
    entries, skipped = _saved_or_fresh_entries(root, stamps)
    skipped += unlisted
    require(entries or skipped, f"no clips or images in {root}; put mp4, mov, mkv, webm, avi, png or jpg files there")
    usable = []
    for entry in entries:
        if entry.kind == "image" or (length := resampled_length(entry, fps)) >= num_frames:
            usable.append(entry)
        else:
            shortfall = f"{length} frames{'' if fps is None else f' at {fps:g} fps'}, and {num_frames} are needed"
            skipped.append(Skipped(entry.path, f"too short: {shortfall}; train on fewer frames or use a longer clip"))
    return FolderIndex(root, usable, sorted(skipped))


def bad_embeddings(index: FolderIndex) -> list[Skipped]:
    """Only the first few are read: each can take 200 MB, and a folder's embeddings come from one script."""
    problems = []
    for path in [entry.embedding for entry in index.usable if entry.embedding][:_CHECKED_EMBEDDINGS]:
        try:
            read_embedding(storage.join(index.root, path))
        except UnreadableFile as error:
            problems.append(Skipped(path, str(error)))
    return problems


def _saved_or_fresh_entries(root: str, stamps: dict[str, str]) -> tuple[list[Entry], list[Skipped]]:
    """An unchanged listing reuses the whole result. Otherwise each unchanged file reuses its record."""
    digest_of_all = hashlib.sha256(os.fsencode("\0".join([*stamps, *stamps.values()]))).hexdigest()
    if saved := _load_cache(root, "entries", digest_of_all):
        return list(map(Entry._make, saved["entries"])), list(map(Skipped._make, saved["skipped"]))

    layout = Layout(root, stamps)
    caption_files = [layout.caption_file(path) for path in layout.media]
    readers: dict[str, Callable[[str], Record]] = dict.fromkeys(layout.media, _read_media)
    readers.update(dict.fromkeys(filter(None, caption_files), lambda file: [read_caption(file)]))
    records = _current_records(root, readers, stamps)

    entries, skipped = [], layout.skipped
    for path, caption_file in zip(layout.media, caption_files, strict=True):
        try:
            kind, frames, width, height, fps, digest = _findings(records[path])
            caption = _findings(records[caption_file], f"its caption {caption_file}: ")[0] if caption_file else ""
            caption = caption or layout.listed_caption(path)
        except UnreadableFile as error:
            skipped.append(Skipped(path, str(error)))
            continue
        embedding = layout.embedding_file(path)
        stamp = stamps[embedding] if embedding else ""
        entries.append(Entry(path, kind, frames, width, height, fps, caption, embedding, digest, stamp))
    if entries and all(record[0] for record in records.values()):
        _save_cache(root, "entries", {"entries": entries, "skipped": skipped}, digest_of_all)
    return entries, skipped


def _findings(record: Record, context: str = "") -> list[Any]:
    if record[1]:
        raise UnreadableFile(context + record[1])
    return record[2:]


def _read_media(location: str) -> Record:
    with Source(location) as source:
        info = probe_source(source)
        return [info.kind, info.frames, info.width, info.height, info.fps, content_digest(source)]


def _current_records(
    root: str, readers: dict[str, Callable[[str], Record]], stamps: dict[str, str]
) -> dict[str, Record]:
    """A record for each file: from the cache where its stamp still matches, otherwise by reading it."""
    cached = _load_cache(root, "files")
    records = {path: record for path in readers if (record := cached.get(path)) and record[0] == stamps[path]}
    stale = [path for path in readers if path not in records]
    if not stale:
        return records

    def read(path: str) -> Record:
        return _read_record(f"{root}/{path}", readers[path], stamps[path])

    threads = min(os.cpu_count() or 1, 8) if storage.is_local(root) else _REMOTE_THREADS
    reported = time.monotonic()
    try:
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(stale), _FILES_PER_ROUND):
                paths = stale[start : start + _FILES_PER_ROUND]
                for done, (path, record) in enumerate(zip(paths, pool.map(read, paths), strict=True), start + 1):
                    records[path] = record
                    if time.monotonic() - reported > _PROGRESS_SECONDS:
                        reported = time.monotonic()
                        log.info(f"Indexing {printable(root)}: {done:,} of {len(stale):,} new files")
    finally:  # an interrupted scan keeps its work
        _save_cache(root, "files", records)
    return records


def _read_record(location: str, reader: Callable[[str], Record], stamp: str) -> Record:
    pauses = iter(_REMOTE_PAUSES)
    while True:
        try:
            return [stamp, "", *reader(location)]
        except UnavailableFile as error:
            if storage.is_local(location) or isinstance(error.__cause__, FileNotFoundError | PermissionError):
                return [None, str(error)]  # no stamp, so the next scan tries again
            if (pause := next(pauses, None)) is None:  # skipping would let an outage change the dataset
                raise InputError(f"{printable(location)} {error}") from error
            time.sleep(pause)
        except UnreadableFile as error:
            return [stamp, str(error)]


def _cache_header(body: bytes, key: str) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, "key": key, "crc32": zlib.crc32(body)}).encode()


def _load_cache(root: str, name: str, key: str = "") -> dict[str, Any]:
    with suppress(OSError):
        header, _, body = (storage.cache_dir("index", root) / f"{name}.jsonl").read_bytes().partition(b"\n")
        if header == _cache_header(body, key):
            return json.loads(body)
    return {}


def _save_cache(root: str, name: str, content: dict[str, Any], key: str = "") -> None:
    body = json.dumps(content, separators=(",", ":")).encode()
    with suppress(OSError):  # without a cache, the next scan is only slower
        storage.write_bytes(storage.cache_dir("index", root) / f"{name}.jsonl", _cache_header(body, key) + b"\n" + body)
