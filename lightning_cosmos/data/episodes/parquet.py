"""Chosen rows of a parquet file, without reading the rest. No file stays open, so forking is safe."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Stream, finite
from lightning_cosmos.errors import explained, optional_import
from lightning_cosmos.storage.reading import Source, UnreadableFile

pa = optional_import("pyarrow", "robots")
pq = optional_import("pyarrow.parquet", "robots")

# Parquet decodes a row group's column as a whole, and only after parsing a footer that describes every group. Past
# these sizes that is too slow for each sample, so the column is unpacked once into the cache, and mapped from there.
_UNPACKED_FROM_ROWS = 1 << 13  # numbers, of a whole file
_UNPACKED_FROM_BYTES = 32 << 20  # pictures, of a row group
_BATCH_ROWS = 1 << 15
_BUFFER_BYTES = 1 << 20
_FOOTER_BYTES = 2 << 20  # as stored; in memory they take ten times that
_LEAST_FOOTER_BYTES = _FOOTER_BYTES // 32


class _Footer(NamedTuple):
    metadata: Any
    starts: np.ndarray  # each row group's first row, then the number of rows


_footers: LRUCache = LRUCache(_FOOTER_BYTES, lambda it: min(it[0].serialized_size + _LEAST_FOOTER_BYTES, _FOOTER_BYTES))
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a loader worker could inherit it held
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cached(_footers, lambda source, stream: (source.location, source.stamp), _lock)
def _footer(source: Source, stream: Stream) -> _Footer:
    metadata = pq.read_metadata(stream)
    return _Footer(metadata, np.cumsum([0, *(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))]))


def release_memory() -> None:
    """After a pass over a whole dataset, or every loader worker would inherit it."""
    with _lock:
        _footers.clear()
    pa.default_memory_pool().release_unused()
    with suppress(OSError, AttributeError, TypeError):  # footers come from malloc, and only glibc has this
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def open_table(source: Source) -> Iterator["Table"]:
    flaws = (pa.ArrowException, OSError, ValueError, IndexError)
    with explained(UnreadableFile, "the parquet file is damaged or unfinished", COPY_AGAIN, flaws):
        yield Table(source)


class Table:
    def __init__(self, source: Source) -> None:
        self._source, self._stream = source, Stream(source)

    @cached_property
    def _starts(self) -> np.ndarray:
        return _footer(self._source, self._stream).starts

    @cached_property
    def _file(self) -> Any:
        metadata = _footer(self._source, self._stream).metadata
        return pq.ParquetFile(self._stream, metadata=metadata, pre_buffer=False, buffer_size=_BUFFER_BYTES)

    @cached_property
    def names(self) -> list[str]:
        return self._file.schema_arrow.names

    @property
    def rows(self) -> int:
        return int(self._starts[-1])

    def whole(self, names: Sequence[str]) -> Any:
        """Those of the columns that exist, as an Arrow table."""
        return self._file.read([name for name in names if name in self.names], use_threads=False)

    def values(self, name: str, first: int, count: int) -> np.ndarray:
        """(count, width), in the stored type."""
        column = self._rows(name, first, count)
        while hasattr(column, "value_lengths") and not column.null_count:
            if len(np.unique(column.value_lengths().to_numpy())) > 1:
                raise UnreadableFile(f"the rows of {name} differ in width; mend or remove the episode")
            column = column.flatten()
            column = getattr(column, "storage", column)
        if column.null_count:
            raise UnreadableFile(f"{name} has empty cells; mend or remove the episode")
        if (values := column.to_numpy(zero_copy_only=False)).dtype.kind not in "biuf" or not values.size:
            raise UnreadableFile(f"{name} holds no numbers; choose another feature, or convert the episode again")
        return values.reshape(count, -1)

    def numbers(self, name: str, first: int, count: int) -> np.ndarray:
        return finite(name, self.values(name, first, count))

    def encoded_pictures(self, name: str, rows: Sequence[int]) -> Iterator[bytes]:
        """For non-decreasing rows."""
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        for group in np.unique(groups).tolist():
            column = self._pictures(name, group)
            for row in np.asarray(rows)[groups == group] - self._starts[group]:
                cell = column[int(row)].as_py()
                if not isinstance(data := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                    raise UnreadableFile(f"a row of {name} holds no picture; save the dataset with its images embedded")
                yield data

    def _rows(self, name: str, first: int, count: int) -> Any:
        column = self._unpacked(name)
        if column is None and self.rows >= _UNPACKED_FROM_ROWS:
            self._unpack(name, self._batches(name, None))
            column = self._unpacked(name)
        if column is None:
            low, high = (np.searchsorted(self._starts, [first, first + count - 1], side="right") - 1).tolist()
            column, first = self._read(name, range(low, high + 1)), first - int(self._starts[low])
        column = pa.concat_arrays(column.slice(first, count).chunks)
        if len(column) != count:
            raise UnreadableFile(f"{name} has fewer rows than the file declares; {COPY_AGAIN}")
        return getattr(column, "storage", column)  # the datasets library wraps matrices in types of its own

    def _pictures(self, name: str, group: int) -> Any:
        # The whole group's size, as asking for a column's aborts the process if the footer is damaged.
        is_large, key = self._file.metadata.row_group(group).total_byte_size >= _UNPACKED_FROM_BYTES, f"{name}\n{group}"
        column = self._unpacked(key) if is_large else None
        if is_large and column is None:
            self._unpack(key, self._batches(name, [group]))
            column = self._unpacked(key)
        return self._read(name, [group]) if column is None else column

    def _read(self, name: str, groups: Iterable[int]) -> Any:
        return pa.Table.from_batches(self._batches(name, list(groups))).column(0)

    def _batches(self, name: str, groups: list[int] | None) -> Iterator[Any]:
        if name not in self.names:
            raise UnreadableFile(f"it has no column {name}; choose other features, or convert the episode again")
        for batch in self._file.iter_batches(_BATCH_ROWS, groups, [name], use_threads=False):
            yield batch.select([name])  # pyarrow reads a name as a prefix: "action" may bring "action.gripper" along

    def _place(self, key: str) -> tuple[Path, dict[bytes, bytes]]:
        digest = hashlib.sha256(os.fsencode(f"{self._source.location}\n{key}")).hexdigest()[:24]
        return storage.cache_dir("columns") / f"{digest}.arrow", {b"stamp": self._source.stamp.encode()}

    def _unpacked(self, key: str) -> Any:
        """None if it is missing, out of date or damaged."""
        path, stamp = self._place(key)
        with suppress(OSError, pa.ArrowException), pa.memory_map(str(path)) as file:
            saved = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
            if saved.schema.metadata == stamp:
                return saved.read_all().column(0)
        return None

    def _unpack(self, key: str, batches: Iterator[Any]) -> None:
        """It only saves time, so a full disk is no error. Damage shows when the rows are read instead."""
        path, stamp = self._place(key)
        with suppress(OSError, pa.ArrowException), storage.open_atomic(path) as file:
            first = next(batches)
            with pa.ipc.new_file(file, first.schema.with_metadata(stamp)) as writer:
                for batch in chain([first], batches):
                    writer.write_batch(batch)
