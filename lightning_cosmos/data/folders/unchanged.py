"""Reading a folder's files for the cache, which must hold just the content that the index saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.cache import ChangedFile
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import ClipSettings, FileSamples
from lightning_cosmos.errors import explained
from lightning_cosmos.storage.reading import Source, UnavailableFile, UnreadableFile


class UnchangedFiles:
    """Raises `ChangedFile` for a file that was replaced before or while it is read."""

    def __init__(self, root: str, settings: ClipSettings) -> None:
        self._files = FileSamples(root, settings)
        self._verified = ""  # a file's clips come one after another, so each process hashes it once

    def pixels(self, entry: Entry, start: int) -> Tensor:
        with _undisturbed(location := f"{self._files.root}/{entry.path}") as state:
            if state != self._verified:
                with Source(location) as source:
                    if not entry.digest.startswith(source.digest()):  # `content_digest` may have added to it
                        raise ChangedFile
                self._verified = state
            return self._files.pixels(entry, start)

    def text(self, entry: Entry) -> Any:
        if entry.embedding is None:
            return entry.caption
        with _undisturbed(location := f"{self._files.root}/{entry.embedding}"):
            with Source(location) as source:
                if source.stamp != entry.embedding_stamp:
                    raise ChangedFile
            return self._files.text(entry)


@contextmanager
def _undisturbed(location: str) -> Iterator[str]:
    before = _state(location)
    try:
        yield before
    except UnreadableFile as error:  # a file that is half written says nothing about the one that it replaces
        if _state(location) != before:
            raise ChangedFile from error
        raise
    if _state(location) != before:
        raise ChangedFile


def _state(location: str) -> str:
    """A hash of all that the store tells: path, size and times, with the inode or ETag."""
    fs, path = storage.filesystem(location)
    with explained(UnavailableFile, "cannot be read", "restore the file, or check the disk or the connection"):
        return fs.ukey(path)
