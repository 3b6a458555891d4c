"""The files under a folder, local or remote."""

import os
from typing import Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, explained, require
from lightning_cosmos.storage.reading import local_stamp, remote_stamp

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})


class Skipped(NamedTuple):
    path: str
    reason: str


def list_files(root: str) -> tuple[dict[str, str], list[Skipped]]:
    """Each visible file's relative path with a stamp that changes when the file does, and the unreadable folders."""
    with explained(InputError, f"cannot list {root}", "check the path and your access to it"):
        fs, folder = storage.filesystem(root)
        require(storage.exists(root), f"the data folder {root} does not exist; check the path")
        require(fs.isdir(folder), f"{root} is a file; give the folder that holds the clips or images")
        return _list_local(root) if storage.is_local(root) else (_list_remote(fs, folder), [])


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _list_local(root: str) -> tuple[dict[str, str], list[Skipped]]:
    stamps: dict[str, str] = {}
    unreadable = []
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        folder = os.path.realpath(f"{root}/{prefix}")
        if folder in ancestors:  # a link that leads back up
            continue
        try:
            entries = os.scandir(folder)
        except OSError as error:
            if not prefix:
                raise
            unreadable.append(Skipped(prefix, f"the folder cannot be listed ({error.strerror}); make it readable"))
            continue
        with entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                try:
                    if entry.is_file():
                        stamps[prefix + entry.name] = local_stamp(entry.stat())
                    elif entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", (*ancestors, folder)))
                    else:
                        entry.stat()  # raises for a broken link; pipes and devices are left out
                except OSError:
                    stamps[prefix + entry.name] = "unavailable"  # opening it will give the reason
    return stamps, unreadable


def _list_remote(fs: Any, folder: str) -> dict[str, str]:
    prefix = folder.rstrip("/") + "/"
    return {
        path[len(prefix) :]: remote_stamp(details)
        for path, details in fs.find(folder, detail=True).items()
        if path.startswith(prefix) and not any(map(_is_hidden, path[len(prefix) :].split("/")))
    }
