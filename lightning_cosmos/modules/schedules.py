import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_cosmos.errors import require


class LambdaLinear(LRScheduler):
    """Cycles of a linear warm-up and a linear decay. Each argument is one value, or a list with one for each cycle.

    Args:
        warm_up_steps: Steps from `f_start` to `f_max`.
        cycle_lengths: Steps of the whole cycle. After the last cycle the factor stays where it ended.
        f_start: Factor on the learning rate at the start.
        f_max: Factor after the warm-up.
        f_min: Factor at the end.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warm_up_steps: int | list[int] = 1000,
        cycle_lengths: int | float | list[int | float] = 10**13,
        f_start: float | list[float] = 1e-6,
        f_max: float | list[float] = 1.0,
        f_min: float | list[float] = 1.0,
    ) -> None:
        settings = (warm_up_steps, cycle_lengths, f_start, f_max, f_min)
        lengths = {len(value) for value in settings if isinstance(value, Sequence)} or {1}
        require(len(lengths) == 1 and 0 not in lengths, "LambdaLinear: give every list one value for each cycle.")
        columns = [value if isinstance(value, Sequence) else [value] * max(lengths) for value in settings]
        self.cycles = [list(cycle) for cycle in zip(*columns, strict=True)]
        fit = all(0 <= warm_up < length for warm_up, length, *_ in self.cycles)
        require(fit, "LambdaLinear: warm_up_steps must be at least 0 and less than cycle_lengths.")
        super().__init__(optimizer)

    def factor(self, step: float) -> float:
        for warm_up, length, f_start, f_max, f_min in self.cycles:
            if step < warm_up:
                return f_start + (f_max - f_start) * step / warm_up
            if step <= length:  # a boundary step belongs to the earlier cycle
                return self._decayed(f_max, f_min, length - step, length - warm_up)
            step -= length
        return self.cycles[-1][-1]

    def _decayed(self, f_max: float, f_min: float, left: float, length: float) -> float:
        return f_min + (f_max - f_min) * left / length

    def get_lr(self) -> list[float | Tensor]:
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


class LambdaCosine(LambdaLinear):
    """`LambdaLinear`, with a decay along half a cosine."""

    def _decayed(self, f_max: float, f_min: float, left: float, length: float) -> float:
        return f_min + (f_max - f_min) * (1 - math.cos(math.pi * left / length)) / 2
