"""torch.compile, for any number of shapes, and with its results kept from run to run."""

import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lightning_cosmos import internals, storage

_MOST_VARIANTS = 1024  # of shapes and modes; past torch's own limit of eight, new ones would run uncompiled
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With static shapes: a graph for each, shared by all blocks."""
    keep_compiled_code()
    fast = torch.compile(function, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with internals.compiler_settings(_MOST_VARIANTS, _source_digest()):
            return fast(*args, **kwargs)

    return run


def keep_compiled_code() -> None:
    """torch's default folder is a temporary one, which a reboot or a new container empties."""
    if os.environ.get(_CACHE_VARIABLE) in (None, default := internals.default_compiler_cache()):
        with suppress(OSError):  # a home that cannot be written leaves the default
            (folder := storage.cache_dir("compiled")).mkdir(parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(folder) if os.access(folder, os.W_OK) else default
    # torch sets this only when it compiles. A run that finds its graphs cached would look for our kernels elsewhere.
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ.get(_CACHE_VARIABLE, default), "triton"))


@functools.cache
def _source_digest() -> str:
    """torch's cache does not look into our operators, so another release must not find this one's code."""
    package = Path(__file__).parents[2]
    files = sorted([*package.glob("kernels/*.py"), *package.glob("networks/fast/*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
