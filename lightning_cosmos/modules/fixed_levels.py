"""A batch's loss at the same few noise levels every time, in place of one random level for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch, Mean, derive_seed
from lightning_cosmos.diffusion.objective import DRAWS, Net, Objective
from lightning_cosmos.evaluation.keys import LEVELS, SAMPLE_LOSSES

_POINTS = 1 << 12


def typical_levels(objective: Objective, count: int, frames: int, device: torch.device) -> Tensor:
    """The medians of `count` equally likely ranges of the levels in training, so that their mean loss is like its."""
    uniform = SobolEngine(DRAWS).draw(_POINTS, dtype=torch.float32) + 0.5 / _POINTS
    levels = objective.noise_levels(torch.special.ndtri(uniform).to(device), frames)
    return levels.sort().values[(2 * torch.arange(count) + 1) * _POINTS // (2 * count)]


def at_fixed_levels(
    batch: Batch,
    size: int,
    count: int,
    objective: Objective,
    problem: Callable[[Sequence[int]], tuple[Any, ...]],
    scores: Callable[..., dict[str, Any]],
) -> dict[str, Any]:
    """The means of `scores` over the levels, and each sample's loss at each. `problem` draws all but the level."""
    seeds = batch.get(contracts.SAMPLE_SEED, range(size))  # never the global seed, which differs between runs
    outputs, losses, levels = [], [], None
    for number in range(count):
        net, latents, noise, drawn_BT, *masks = problem([derive_seed(int(seed), "level", number) for seed in seeds])
        levels = typical_levels(objective, count, latents.shape[2], latents.device) if levels is None else levels
        per_frame = [each.expand_as(drawn_BT) for each in (levels[number].to(drawn_BT), *masks)]
        tensors, kept = (latents, noise, *per_frame), _Kept(net)
        outputs.append(scores(batch, kept, *tensors))
        rows = (objective.losses(kept.row(i, size), *(each[i : i + 1] for each in tensors)) for i in range(size))
        losses.append(torch.stack([row["loss"].detach() for row in rows]))
    means = {key: _mean([output[key] for output in outputs]) for key in outputs[0]}
    means |= {f"loss_level_{number}": output["loss"] for number, output in enumerate(outputs, 1)}
    return {**means, SAMPLE_LOSSES: torch.stack(losses, 1), LEVELS: levels}


class _Kept:
    """An objective may give only a batch's mean. Replaying the network's answers gives a sample's at no cost."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.answers: list[Tensor] = []

    def __call__(self, x: Tensor, timestep: Tensor) -> Tensor:
        self.answers.append(self.net(x, timestep))
        return self.answers[-1]

    def row(self, index: int, size: int) -> Net:
        answers = iter(self.answers)
        return lambda x, timestep: next(answers)[index::size]


def _mean(values: list[Any]) -> Any:
    if isinstance(values[0], Mean):
        return Mean(_mean([each.value for each in values]), values[0].samples)
    return sum(values) / len(values) if isinstance(values[0], Tensor | float | int) else values[0]
