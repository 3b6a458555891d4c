"""Samples from any source as an endless stream of batches. `cosmos check` imports this without torch."""

from typing import TYPE_CHECKING

from lightning_cosmos import _answer_for, _on_first_use

if TYPE_CHECKING:
    from lightning_cosmos.data.episodes.datamodule import EpisodeDataModule
    from lightning_cosmos.data.episodes.writing import write_episodes
    from lightning_cosmos.data.folders.datamodule import FolderDataModule
    from lightning_cosmos.data.source import SampleSource
    from lightning_cosmos.data.stream_module import StreamDataModule
    from lightning_cosmos.data.workers import shield_worker
    from lightning_cosmos.media.writing import save_clip

__all__ = ["FolderDataModule", "SampleSource", "StreamDataModule", "save_clip", "shield_worker"]
__all__ += ["EpisodeDataModule", "write_episodes"]
__getattr__ = _on_first_use(
    EpisodeDataModule="data.episodes.datamodule",
    write_episodes="data.episodes.writing",
    FolderDataModule="data.folders.datamodule",
    SampleSource="data.source",
    StreamDataModule="data.stream_module",
    save_clip="media.writing",
    shield_worker="data.workers",
)
_answer_for(__name__, "datamodule", "writing")
