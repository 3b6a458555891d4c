import math
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.evaluation.samples import files_of, sample_losses
from lightning_cosmos.evaluation.statistics import mean_of


class LossSpread:
    """The standard error of one validation's loss, from the steps that return each sample's."""

    def __init__(self) -> None:
        self._batches: list[tuple[list[str], Tensor]] = []

    def add(self, trainer: Trainer, outputs: Any, batch: Any) -> int:
        """Returns how many samples it took."""
        if (losses := sample_losses(outputs)) is None:
            return 0
        files = files_of(batch, len(losses), f"{trainer.global_rank}.{len(self._batches)}")
        self._batches.append((files, losses.float().mean(1)))
        return len(files)

    def stderr(self, trainer: Trainer) -> float | None:
        """Every rank must call it."""
        own = [pair for files, losses in self._batches for pair in zip(files, losses.tolist(), strict=False)]
        finite = [pair for pairs in Ranks.of(trainer).each(lambda: own) for pair in pairs if math.isfinite(pair[1])]
        return stderr if finite and math.isfinite(stderr := mean_of(finite).stderr) else None
