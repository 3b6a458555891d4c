"""One process at a time in a run folder, and no trace of a start that fails."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import UNKNOWN_RUN
from lightning_cosmos.errors import InputError, RunError, brief, explained, log, require
from lightning_cosmos.runs.folder import CONFIG_FILE, STORE_SECONDS
from lightning_cosmos.storage import leases

_WRITTEN_AT_START = r"config\.yaml|job_env\.yaml|metrics\.jsonl|wandb|shapes-\d+x\d+"


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    if not storage.is_local(folder):
        with _leased(folder) if storage.is_s3(folder) else nullcontext():
            yield
        return
    remedy, holder = "choose another --trainer.default_root_dir.", Path(folder, ".holder")
    require(not os.path.isfile(folder), f"{folder} cannot be the run folder, as it is a file; {remedy}")
    lock = FileLock(os.path.join(folder, ".lock"), blocking=False)
    try:
        os.makedirs(folder, exist_ok=True)
        lock.acquire()
        holder.write_text(f"pid {os.getpid()} on {platform.node()}")
    except Timeout:
        who = holder.read_text() if holder.exists() else "just started"
        raise InputError(f"Another process ({who}) is training in {folder}. Stop it, or {remedy}") from None
    except OSError as error:
        require(os.path.isdir(folder), f"{folder} cannot be the run folder ({error.strerror}); {remedy}")
        log.warning(f"{folder} cannot be locked ({brief(error)}); do not start a second run in it.")
    try:
        yield
    finally:
        lock.release()


def _leased(folder: str) -> ExitStack:
    def give_way(other: str) -> None:
        log.error(f"Another process ({other}) took over {shown} while this one was out of reach, so this one ends.")
        os._exit(1)  # an orderly end would save and prune in the other's folder

    stack, shown = ExitStack(), storage.redact(folder)
    with explained(RunError, f"Cannot read {shown}", UNKNOWN_RUN):
        try:
            stack.enter_context(leases.leased(folder, give_way))
        except leases.Taken as who:
            remedy = "Stop it, or choose another --trainer.default_root_dir."
            raise InputError(f"Another process ({who}) is training in {shown}. {remedy}") from None
    return stack


@contextmanager
def claimed(folder: str, has_trained: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock. If a new run fails before it trains, take back what it has written."""
    is_local = storage.is_local(folder)
    made = [path for path in (Path(folder), *Path(folder).parents) if is_local and not os.path.exists(path)]
    abandoned = False
    try:
        with locked(folder):
            before = _names_in(folder)
            try:
                yield
            except Exception:
                abandoned = not has_trained() and before is not None and CONFIG_FILE not in before
                for name in (_names_in(folder) or set()) - (before or set()) if abandoned else ():
                    if re.fullmatch(_WRITTEN_AT_START, name):
                        with suppress(Exception):
                            storage.remove(storage.join(folder, name))
                raise
    finally:
        with suppress(OSError):
            if abandoned and is_local and set(os.listdir(folder)) <= {".lock", ".holder"}:
                for path in Path(folder).iterdir():
                    path.unlink()
                for path in made:
                    path.rmdir()


def _names_in(folder: str) -> set[str] | None:
    with suppress(Exception):  # reading the config reports a store's failure
        return set(storage.within(STORE_SECONDS, lambda: storage.list_names(folder)))
    return None
