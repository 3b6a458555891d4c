"""What LoRA files do to a network's weights: weighing, adding up, merging and factoring it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_cosmos.parallel import sharding


@dataclass
class WeightChanges:
    """By the name of each weight. One may have both kinds."""

    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # A (rank, in) and scale · B (out, rank)
    differences: dict[str, Tensor] = field(default_factory=dict)

    def names(self) -> list[str]:
        return list(self.factors | self.differences)

    def include(self, other: "WeightChanges", strength: float = 1.0) -> None:
        """Factors are put side by side, so ranks add up and nothing is approximated."""
        for name, (down, up) in other.factors.items():
            down, up = down.float(), strength * up.float()
            if earlier := self.factors.get(name):
                down, up = torch.cat([earlier[0], down]), torch.cat([earlier[1], up], dim=1)
            self.factors[name] = down, up
        for name, difference in other.differences.items():
            self.differences[name] = self.differences.get(name, 0) + strength * difference.float()

    def add_to(self, weights: Mapping[str, Tensor]) -> None:
        """In place, to this rank's part. The weights should be float32: bfloat16 rounds a small change away."""
        for name in self.names():
            part = sharding.local(weights[name])
            if name in self.differences:
                part.add_(sharding.local_part(self.differences[name], weights[name]).to(part))
            if name in self.factors:
                down, up = self.factors[name]
                part.addmm_(sharding.local_part(up, weights[name]).to(part), down.to(part))

    def factored(self, base: Mapping[str, Tensor]) -> "WeightChanges":
        """With the differences of matrices as adapters too, which every reader of LoRA files can apply."""
        result = WeightChanges(dict(self.factors), {k: d for k, d in self.differences.items() if d.ndim != 2})
        for name in self.differences.keys() - result.differences.keys():
            result.include(WeightChanges({name: _factors(self.differences[name], base[name])}))
        return result


def _factors(difference: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Of the lowest rank that loses no more than rounding the weight to float32 does."""
    left, values, right = torch.linalg.svd(difference.double(), full_matrices=False)
    # An m × n matrix of independent errors of size e has singular values up to e (√m + √n).
    error = torch.finfo(torch.float32).eps * (weight.float() + difference).square().mean().sqrt()
    rank = max(1, int((values > error * sum(size**0.5 for size in weight.shape)).sum()))
    return right[:rank], left[:, :rank] * values[:rank]
