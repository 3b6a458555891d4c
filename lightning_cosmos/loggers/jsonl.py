import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_cosmos import internals, storage
from lightning_cosmos.errors import RunError, brief, log, printable
from lightning_cosmos.loggers.local_file import LocalFile
from lightning_cosmos.loggers.rows import (
    EVAL_FILE,
    EVALUATION,
    PARTS,
    STEP,
    TRAIN_FILE,
    Row,
    encode,
    merge,
    read_rows,
    spare_of,
    to_json,
)
from lightning_cosmos.storage import uploads

_ROWS_PER_PART = 32
_STORE_SECONDS = 10.0  # the longest wait for a remote file's history, at the start and at the end


def _temporary_file() -> str:
    """Its folder is made by the first write, which may fail without harm."""
    return os.path.join(tempfile.gettempdir(), f"cosmos-{uuid.uuid4().hex}", TRAIN_FILE)


def _put(location: str, data: bytes) -> bool:
    """With no room on this machine for the queue, a remote file is written directly."""
    if uploads.put(location, data):
        return True
    with suppress(Exception):
        if not storage.is_local(location) and uploads.drain():
            storage.within(_STORE_SECONDS, lambda: storage.write_bytes(location, data))
            return True
    return False


class _RemoteFile:
    """Object stores cannot append. New rows go up in small parts, and the whole file each time it has doubled."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.history_known = False  # until it is, writing the whole file would lose earlier rows
        self.unwritten: list[Row] = []
        self._part: list[Row] = []
        self._part_name = ""
        self._whole_size = 0

    def history(self) -> list[Row]:
        try:
            rows = storage.within(_STORE_SECONDS, lambda: read_rows(self.url))
        except Exception as error:
            log.warning(f"cannot read {storage.redact(self.url)} ({brief(error)}). New rows will be stored beside it.")
            return []
        self.history_known = True
        return rows

    def add(self, row: Row, mirror: LocalFile) -> None:
        if not self._part or len(self._part) >= _ROWS_PER_PART:
            self._part, self._part_name = [], f"{time.time_ns():020d}.jsonl"
        self._part = merge([*self._part, row])
        if not _put(storage.join(self.url + PARTS, self._part_name), encode(self._part)):
            self.unwritten.append(row)
        with suppress(OSError):
            if self.history_known and mirror.is_whole and os.path.getsize(mirror.path) >= 2 * self._whole_size:
                self._put_whole(storage.read_bytes(mirror.path))

    def _put_whole(self, data: bytes) -> bool:
        self._whole_size = len(data)
        return _put(self.url, data)

    def replace(self, rows: list[Row]) -> None:
        """Make the file hold just these rows, with no parts."""
        if not self.history_known or not self._put_whole(encode(rows)):
            return
        self._part, self.unwritten = [], []
        if uploads.drain():
            # Listed now, so that a deletion that is slow to run cannot take newer parts with it.
            with suppress(Exception):
                folder = self.url + PARTS
                names = storage.within(_STORE_SECONDS, lambda: storage.list_names(folder))
                for name in names:
                    storage.within(_STORE_SECONDS, lambda name=name: storage.remove(storage.join(folder, name)))  # type: ignore[misc]


class JSONLLogger(Logger):
    """Write `metrics.jsonl`: one strict-JSON object a step, with `global_step`, `created_at` and all of its keys.

    Only rank 0 writes, and each row is flushed at once. NaN becomes null. The rows of `trainer.validate` and
    `trainer.test` go to `metrics.eval.jsonl`, each call's with its own `evaluated_at`.

    Args:
        save_dir: A path or any fsspec URL.

    Example::

        with JSONLLogger("runs/a") as logger:
            logger.log_metrics({"loss": 0.5}, step=1)
    """

    name = version = ""

    def __init__(self, save_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        self._save_dir = storage.normalize(save_dir)
        self._file: LocalFile | None = None
        self._starting: tuple[Trainer, int] | None = None  # a `fit` that has not rewound yet, and its step beforehand
        self._own_step_0: list[Row] = []  # logged before it is known whether this run is a new one
        self._aim_at(TRAIN_FILE)

    def _aim_at(self, filename: str) -> None:
        self.labels: Row = {EVALUATION: datetime.now(UTC).isoformat()} if filename == EVAL_FILE else {}  # on each row
        self._location = storage.join(self._save_dir, filename)
        self._remote = None if storage.is_local(self._save_dir) else _RemoteFile(self._location)

    @property
    def save_dir(self) -> str:
        return self._save_dir

    log_dir = save_dir

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The file holds metrics only."""

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Lightning calls this as each run starts. It is a logger's only sight of the trainer."""
        if (trainer := internals.attached_trainer(model)) is None:
            return
        if trainer.state.fn == "fit":
            self._starting = (trainer, trainer.global_step)
        else:  # their steps start anew, and would overwrite those of training
            self.finalize("success")
            self._aim_at(EVAL_FILE)

    def _open(self, up_to_step: float = float("inf")) -> LocalFile:
        """Bring the file to a clean state: each step once, in order, and no torn line."""
        remote, unwritten = self._remote, self._file.unwritten if self._file else []
        first_path = _temporary_file() if remote else self._location
        path = self._file.path if self._file else first_path
        try:
            earlier = remote.history() if remote and not remote.history_known else []
            rows = merge([*earlier, *read_rows(path), *unwritten])
            kept = [row for row in rows if row[STEP] <= up_to_step]
            if up_to_step == 0 and len(kept) < len(rows):  # a new run in a used folder: no checkpoint vouches for it
                stem = self._location.removesuffix(".jsonl")
                aside = f"{stem}.before-{time.strftime('%Y%m%d-%H%M%S')}.jsonl"
                if not _put(aside, encode(rows)):
                    shown = printable(storage.redact(aside))
                    raise RunError(f"Cannot keep an earlier run's rows in {shown}. Free space, or use another folder.")
                log.warning(f"this run starts at step 0, so an earlier one's rows move to {storage.redact(aside)}.")
                kept = self._own_step_0
            self._file = LocalFile(path, kept, mirror=remote is not None)
        except OSError as error:
            spare = _temporary_file()
            log.warning(f"cannot open {path} ({brief(error)}). Training goes on, with metrics in {spare}.")
            self._file = LocalFile(spare, unwritten)
            return self._file
        if remote and rows:
            remote.replace(kept)
        return self._file

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to log again. Our callbacks call this."""
        self._starting = None
        if self._file is None or self._file.last_step > step or not self._file.in_order:
            self._open(step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._rewind_unasked(step)
        file = self._file or self._open()
        values = to_json(metrics)
        named_step = values.pop(STEP, None)
        if step is None:
            step = file.last_step + 1 if named_step is None else named_step
        row = {STEP: int(step), "created_at": datetime.now(UTC).isoformat(), **self.labels, **values}
        if step == 0:
            self._own_step_0 = merge([*self._own_step_0, row])
        file.add(row)
        if self._remote:
            self._remote.add(row, file)

    def _rewind_unasked(self, row_step: int | None) -> None:
        """Without our callbacks. While the trainer's step is 0, a checkpoint may yet be restored."""
        if self._starting is not None and (now := self._starting[0].global_step):
            trainer, step_before = self._starting
            last = now - 1 if row_step == now - 1 > 0 else now  # `self.log` counts from 0
            self.rewind(last if trainer.ckpt_path or step_before else 0)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        location, lost = printable(storage.redact(self._location)), self._close()
        self._file, self._starting, self._own_step_0 = None, None, []
        self._aim_at(TRAIN_FILE)
        if lost:
            log.error(f"no disk takes these rows of {location}:\n{encode(lost).decode().rstrip()}")
        if lost and status == "success":
            raise RunError(f"{location} lacks the {len(lost)} row(s) above. Free some space, and append them to it.")

    def _close(self) -> list[Row]:
        """Returns the rows that are stored nowhere."""
        if self._file is None and not os.path.exists(spare_of(self._location)):
            return []
        file = self._file if self._file and self._file.in_order and not self._remote else self._open()
        if not self._remote:
            return file.close()
        if uploads.flush():
            shutil.rmtree(os.path.dirname(file.path), ignore_errors=True)
        return merge(self._remote.unwritten)

    def __enter__(self) -> "JSONLLogger":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize("success")
