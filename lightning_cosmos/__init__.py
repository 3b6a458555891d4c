"""Train and post-train Cosmos video world models and robot policies on PyTorch Lightning."""

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_cosmos.errors import CosmosError, InputError, RunError

if TYPE_CHECKING:
    from lightning_cosmos.runs.wiring import build

__version__ = "0.2.0"
__all__ = ["CosmosError", "InputError", "RunError", "build"]


def _on_first_use(**files: str) -> Callable[[str], Any]:
    """A package's `__getattr__`, for names whose files import more than all of its users need."""

    def load(name: str) -> Any:
        if name not in files:
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.{files[name]}"), name)

    return load


def _answer_for(package: str, *former_files: str) -> None:
    """Configs and checkpoints may name a class by the file that an earlier release had it in."""
    sys.modules.update({f"{package}.{file}": sys.modules[package] for file in former_files})


__getattr__ = _on_first_use(build="runs.wiring")
