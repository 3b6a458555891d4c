"""A metrics file on a disk that may fill up or go away."""

import io
import os
from collections import deque
from contextlib import suppress

from lightning_cosmos import storage
from lightning_cosmos.errors import brief, log, printable
from lightning_cosmos.loggers.rows import STEP, Row, encode, merge, place, spare_of


class _Appender:
    """Holds rows until the disk takes them, and leaves no torn line. The last row is rewritten as keys join it."""

    def __init__(self, path: str, rows: list[Row]) -> None:
        """The file is to hold just `rows`. What it has of them stays, and cutting off the rest takes no space."""
        self.path = path
        self.unwritten = deque(rows)
        self._last: Row | None = None
        self._end = 0
        with suppress(OSError), open(path, "rb") as file:
            while self.unwritten and file.readline() == encode([self.unwritten[0]]):
                self._last, self._end = self.unwritten.popleft(), file.tell()

    def write(self, *rows: Row) -> OSError | None:
        self.unwritten += rows
        try:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with io.FileIO(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
                self._end = min(self._end, file.seek(0, os.SEEK_END))
                try:
                    while self.unwritten:
                        self._write_row(file, self.unwritten[0])
                        self.unwritten.popleft()
                finally:
                    file.truncate(self._end)
        except OSError as error:
            return error
        return None

    def _write_row(self, file: io.FileIO, row: Row) -> None:
        replaced = b""
        if self._last and place(row) == place(self._last):
            row, replaced = {**self._last, **row}, encode([self._last])
        start, rest = file.seek(max(0, self._end - len(replaced))), encode([row])
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.seek(start)
            file.write(replaced)
            raise
        self._last, self._end = row, file.tell()


class LocalFile:
    """Rows that it cannot take wait in a spare file, which `read_rows` reads too. A `mirror` needs none."""

    def __init__(self, path: str, rows: list[Row], mirror: bool = False) -> None:
        self.path, self._mirror = path, mirror
        self.in_order = True
        self.last_step: int = rows[-1][STEP] if rows else -1
        self._spare: _Appender | None = None
        if exists := bool(rows) or os.path.exists(path):
            with suppress(OSError):
                storage.write_bytes(path, encode(rows))
        self._main = _Appender(path, rows)
        if exists:
            self._write()
        if not self._spare:
            self._drop_spare()

    @property
    def is_whole(self) -> bool:
        return not self._main.unwritten

    @property
    def unwritten(self) -> list[Row]:
        return merge(self._main.unwritten)

    def add(self, row: Row) -> None:
        self.in_order &= row[STEP] >= self.last_step
        self.last_step = row[STEP]
        self._write(row)

    def _write(self, *rows: Row) -> None:
        if (error := self._main.write(*rows)) is None or self._mirror:
            if self._spare:
                self._drop_spare()
        elif self._spare:
            self._spare.write(*rows)
        else:
            self._spare = _Appender(spare_of(self.path), self.unwritten)
            where = "memory only" if self._spare.write() else self._spare.path
            log.warning(
                f"cannot write {printable(self.path)} ({brief(error)}). Training goes on, and new rows wait in "
                f"{where}. Free some space there, or mend the folder."
            )

    def _drop_spare(self) -> None:
        self._spare = None
        with suppress(OSError):
            storage.remove(storage.parent(spare_of(self.path)))

    def close(self) -> list[Row]:
        """Try once more, and return the rows that are on no disk."""
        if self._spare:
            self._write()
        if not self._spare:
            return []
        if len(self._spare.unwritten) < len(self._main.unwritten):
            log.warning(
                f"{printable(self.path)} lacks rows that are kept in {self._spare.path}. Once it can be written, "
                "running the same command on this machine moves them there."
            )
        return merge(self._spare.unwritten) if self._main.unwritten else []
