"""How far the features of generated frames are from those of the true ones, taken as two distributions."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torchmetrics.image.kid import poly_kernel

from lightning_cosmos.evaluation.statistics import Estimate

FEWEST_FILES = 3


def frechet_distance(real_ND: Tensor, generated_ND: Tensor) -> float:
    """Between Gaussians with their means and covariances. It is exact with fewer rows than columns too."""
    a, b = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (real_ND, generated_ND))
    a, b = (torch.linalg.qr(rows, mode="r").R for rows in (a, b))  # the same covariances, from at most D rows
    overlap = torch.linalg.svdvals(a @ b.T).sum()  # the trace of the square root of the covariances' product
    apart = (real_ND.mean(0) - generated_ND.mean(0)).square().sum()
    return float(apart + a.square().sum() + b.square().sum() - 2 * overlap)


def distances(features: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, Estimate]:
    """`features` has, for each file, those of its true frames and of as many generated ones."""
    real, generated = (torch.cat(rows).double() for rows in zip(*features.values(), strict=True))
    file_N = torch.cat([torch.full((len(rows),), number) for number, (rows, _) in enumerate(features.values())])
    cross = poly_kernel(real, generated)
    terms_NN = poly_kernel(real, real) + poly_kernel(generated, generated) - cross - cross.T

    def scores(kept_N: Tensor) -> dict[str, float]:
        # The kernel distance is unbiased only over independent pairs, and the frames of one clip are not.
        pairs_NN = kept_N & kept_N[:, None] & (file_N != file_N[:, None])
        frechet = frechet_distance(real[kept_N], generated[kept_N])
        return {"dino_frechet": frechet, "dino_kernel": float(terms_NN[pairs_NN].mean())}

    without = {file: scores(file_N != number) for number, file in enumerate(features)}
    return {
        name: Estimate(value, {file: others[name] for file, others in without.items()})
        for name, value in scores(file_N >= 0).items()
    }
