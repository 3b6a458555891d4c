"""What the user is told: errors that name the cause and the remedy, and the package's log."""

import importlib
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

log = logging.getLogger("lightning_cosmos")


class CosmosError(Exception):
    """The command line prints these without a traceback."""


class InputError(CosmosError, ValueError):
    """An argument, config or file cannot be used."""


class UnavailableEncoder(InputError):
    """It cannot be loaded. A run from a cache or from precomputed embeddings can go on without it."""


class RunError(CosmosError, RuntimeError):
    """A run cannot go on safely."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def brief(error: BaseException) -> str:
    """Another library's exception as one short line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}" if text else type(error).__name__


@contextmanager
def explained(kind: type[CosmosError], problem: str, remedy: str, catching: Any = Exception) -> Iterator[None]:
    """Another library's errors become ours, with the cause between problem and remedy. Stores raise any type."""
    try:
        yield
    except CosmosError:
        raise
    except catching as error:
        raise kind(f"{problem} ({brief(error)}){'.' if remedy[0].isupper() else ';'} {remedy}") from error


def optional_import(module: str, extra: str = "pretrained") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f'{error.name} is not installed. In the checkout, run: pip install ".[{extra}]"') from error


def listed(names: Collection[str], most: int = 6) -> str:
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey: control characters become escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def _escape(record: logging.LogRecord) -> bool:
    """Messages quote users' paths and captions."""
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True


class _Console(logging.Handler):
    """Prints without any set-up, and leaves the printing to an application that has its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in logging.root.handlers):
            return
        # The streams are looked up now, because progress bars and notebooks replace them.
        stream, prefix = (sys.stderr, "Warning: ") if record.levelno >= logging.WARNING else (sys.stdout, "")
        with suppress(OSError, ValueError):  # a closed pipe must not end a run
            stream.write(f"{prefix}{record.getMessage()}\n")
            stream.flush()


log.addFilter(_escape)
log.addHandler(_Console())
log.setLevel(logging.INFO)
