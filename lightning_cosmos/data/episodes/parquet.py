"""Chosen rows of a parquet file, without reading the rest. No file stays open, so forking is safe."""

import hashlib
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Stream, finite
from lightning_cosmos.errors import explained, optional_import
from lightning_cosmos.storage.reading import Source, UnreadableFile

pa = optional_import("pyarrow", "robots")
pq = optional_import("pyarrow.parquet", "robots")

# Parquet decodes a row group's column as a whole. Past these sizes, it is unpacked once into the cache and mapped.
_UNPACKED_FROM_NUMBERS = 1 << 17
_UNPACKED_FROM_BYTES = 16 << 20
_FOOTER_BYTES = 4 << 20  # as stored; in memory they take several times that
_LEAST_FOOTER_BYTES = _FOOTER_BYTES // 64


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


@contextmanager
def open_table(source: Source) -> Iterator["Table"]:
    with explained(
        UnreadableFile, "the parquet file is damaged or unfinished", COPY_AGAIN, (pa.ArrowException, OSError)
    ):
        yield Table(source)


class Table:
    def __init__(self, source: Source) -> None:
        stream = Stream(source)
        self._source, (metadata, self._starts) = source, _footer(source, stream)
        self._file = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False)
        self.rows = int(self._starts[-1])
        self.names: list[str] = self._file.schema_arrow.names

    def whole(self, names: Sequence[str]) -> Any:
        """Those of the columns that exist, as an Arrow table."""
        return self._file.read([name for name in names if name in self.names], use_threads=False).select(
            [name for name in names if name in self.names]
        )

    def values(self, name: str, first: int, count: int) -> np.ndarray:
        """(count, width), in the stored type."""
        column = self._rows(name, first, count)
        while pa.types.is_nested(column.type) and hasattr(column, "value_lengths") and not column.null_count:
            if len(np.unique(column.value_lengths().to_numpy())) > 1:
                raise UnreadableFile(f"the rows of {name} differ in width; mend or remove the episode")
            column = column.flatten()
            column = getattr(column, "storage", column)
        if column.null_count:
            raise UnreadableFile(f"{name} has empty cells; mend or remove the episode")
        return column.to_numpy(zero_copy_only=False).reshape(count, len(column) // count)

    def numbers(self, name: str, first: int, count: int) -> np.ndarray:
        return finite(name, self.values(name, first, count))

    def encoded_pictures(self, name: str, rows: Sequence[int]) -> Iterator[bytes]:
        """For non-decreasing rows."""
        groups = np.searchsorted(self._starts, rows, side="right") - 1
        for group in np.unique(groups).tolist():
            column = self._column(name, group)
            for row in np.asarray(rows)[groups == group] - self._starts[group]:
                cell = column[int(row)].as_py()
                if not isinstance(data := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                    raise UnreadableFile(f"a row of {name} holds no picture; save the dataset with its images embedded")
                yield data

    def _rows(self, name: str, first: int, count: int) -> Any:
        low, high = np.searchsorted(self._starts, [first, first + count - 1], side="right") - 1
        pieces = pa.chunked_array([chunk for i in range(low, high + 1) for chunk in self._column(name, i).chunks])
        column = pa.concat_arrays(pieces.slice(first - int(self._starts[low]), count).chunks)
        return getattr(column, "storage", column)  # the datasets library wraps matrices in types of its own

    def _column(self, name: str, group: int) -> Any:
        if name not in self.names:
            raise UnreadableFile(f"it has no column {name}; choose other features, or convert the episode again")
        if not self._is_large(name, group):
            return self._read(name, group).column(0)
        key = hashlib.sha256(os.fsencode(f"{self._source.location}\n{name}\n{group}")).hexdigest()[:24]
        path, stamp = storage.cache_dir("columns") / f"{key}.arrow", {b"stamp": self._source.stamp.encode()}
        with suppress(OSError, pa.ArrowException), pa.memory_map(str(path)) as file:  # missing or damaged: unpack it
            if (saved := pa.ipc.open_file(file)).schema.metadata == stamp:
                return saved.read_all().column(0)
        table = self._read(name, group).replace_schema_metadata(stamp)
        with suppress(OSError), storage.open_atomic(path) as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
        return table.column(0)

    def _read(self, name: str, group: int) -> Any:
        # pyarrow reads a name as a prefix, so "action" may bring "action.gripper" along.
        return self._file.read_row_group(group, [name], use_threads=False).select([name])

    def _is_large(self, name: str, group: int) -> bool:
        about = self._file.metadata.row_group(group)
        leaves = (about.column(i) for i in range(about.num_columns))
        return any(
            leaf.num_values >= _UNPACKED_FROM_NUMBERS or leaf.total_uncompressed_size >= _UNPACKED_FROM_BYTES
            for leaf in leaves
            if f"{leaf.path_in_schema}.".startswith(f"{name}.")
        )
