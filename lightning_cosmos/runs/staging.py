"""An export's files appear together: they are written aside, and moved into place once all are whole."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lightning_cosmos import storage
from lightning_cosmos.errors import RunError, explained


@contextmanager
def staged(folder: str, marker: str, is_earlier: Callable[[str], bool]) -> Iterator[str]:
    """Yields where to write the files of `folder`.

    `marker` is the file that makes them look whole. `is_earlier` knows the names of the files that they replace.
    """
    stage, shown = storage.join(folder, f".{marker}{storage.PARTIAL_SUFFIX}"), storage.redact(folder)
    is_new = storage.is_local(folder) and not os.path.exists(folder)
    remedy = "Nothing there has changed. Free some space, check that it is writable, or choose another place."
    try:
        with explained(RunError, f"Cannot export to {shown}", remedy):
            storage.remove(stage)  # left by an export that was killed
            if storage.is_local(stage):
                os.makedirs(stage)
            yield stage
    except BaseException:
        with suppress(Exception):
            storage.remove(stage)
            if is_new:
                os.rmdir(folder)
        raise
    remedy = f"Export again, or move the rest there from {storage.redact(stage)}."
    with explained(RunError, f"Cannot move the export into {shown}", remedy):
        fs, root = storage.filesystem(stage)
        names = sorted((file.removeprefix(f"{root}/") for file in fs.find(root)), key=lambda name: name == marker)
        earlier = sorted(filter(is_earlier, storage.list_names(folder)), key=lambda name: name != marker)
        if {*names, *earlier} != {marker}:  # until the marker is back, no mix of old and new files looks whole
            for name in earlier:
                storage.remove(storage.join(folder, name))
        for name in names:
            _move(storage.join(stage, name), storage.join(folder, name))
        storage.remove(stage)


def _move(source: str, target: str) -> None:
    if storage.is_local(source):
        os.makedirs(storage.parent(target), exist_ok=True)
        os.replace(source, target)
    else:
        fs, path = storage.filesystem(source)
        fs.cp_file(path, storage.filesystem(target)[1])  # within the store
