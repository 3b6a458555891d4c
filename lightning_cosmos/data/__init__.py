"""A folder of clips, images and captions as an endless stream of batches."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_cosmos.data.datamodule import FolderDataModule
    from lightning_cosmos.data.workers import shield_worker

__all__ = ["FolderDataModule", "shield_worker"]
_HOMES = {"FolderDataModule": "datamodule", "shield_worker": "workers"}


def __getattr__(name: str) -> Any:
    # On first use, so that `cosmos check` starts without importing torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
