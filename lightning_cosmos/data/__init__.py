"""A folder of clips, images and captions as an endless stream of batches."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_cosmos.data.datamodule import FolderDataModule
    from lightning_cosmos.data.workers import shield_worker
    from lightning_cosmos.data.writing import save_clip

__all__ = ["FolderDataModule", "save_clip", "shield_worker"]
_HOMES = {"FolderDataModule": "datamodule", "save_clip": "writing", "shield_worker": "workers"}


def __getattr__(name: str) -> Any:
    # On first use, so that `cosmos check` starts without importing torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
