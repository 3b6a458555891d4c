"""The package's logger. It prints without any set-up, and leaves the printing to an application that has its own."""

import logging
import sys

log = logging.getLogger("lightning_cosmos")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in logging.root.handlers):
            return
        # The streams are looked up now, because progress bars and notebooks replace them.
        stream, prefix = (sys.stderr, "Warning: ") if record.levelno >= logging.WARNING else (sys.stdout, "")
        try:
            stream.write(f"{prefix}{record.getMessage()}\n")
            stream.flush()
        except (OSError, ValueError):  # a closed pipe must not end a run
            pass


log.addHandler(_Console())
log.setLevel(logging.INFO)
