"""A held-out clip generated again from its first frames, beside the truth."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.contracts import Batch
from lightning_cosmos.errors import require
from lightning_cosmos.evaluation.pixels import pixel_scores


@runtime_checkable
class Continues(contracts.Generates, Protocol):
    tokenizer: Any

    def model_inputs(self, batch: Batch) -> Any: ...


class Continuation(NamedTuple):
    truth: Tensor  # uint8 (3, T, H, W)
    generated: Tensor
    given: Tensor  # (T,), true for the frames that the model was shown
    is_decoded: bool  # the batch had only latents, so the truth has been through the tokenizer

    def scores(self) -> dict[str, float]:
        """Of the frames that were not given. Without a given one, there is no reason to match the truth."""
        if not self.given.any():
            return {}
        places = torch.arange(len(self.given), device=self.given.device)
        last_given = torch.where(self.given, places, places[self.given][0]).cummax(0).values
        new, truth = ~self.given, self.truth[:, ~self.given]
        repeating = pixel_scores(self.truth[:, last_given[new]], truth)
        return pixel_scores(self.generated[:, new], truth) | {f"repeat_{k}": v for k, v in repeating.items()}


def latent_frames(module: Continues, given_frames: int) -> int:
    step = module.tokenizer.temporal
    require((given_frames - 1) % step == 0, f"given_frames is {given_frames}; use 1, {1 + step}, and so on.")
    return 1 + (given_frames - 1) // step


def continued(module: Continues, sample: Batch, given_frames: int, **options: Any) -> Continuation:
    """`sample` is a batch of one. An image is generated from its caption. `options` go to the sampler."""
    sample = {**sample, contracts.NUM_CONDITIONAL_FRAMES: latent_frames(module, given_frames)}
    inputs = module.model_inputs(sample)  # a subclass may give other frames than the first
    generated = module.generate_like(sample, prompts=None, count=1, **options)[0]
    truth = sample[contracts.VIDEO] if contracts.VIDEO in sample else sample[contracts.IMAGES][:, :, None]
    if is_decoded := truth.dtype != torch.uint8:
        truth = module.tokenizer.decode(inputs.latents)
    step, places = module.tokenizer.temporal, torch.arange(truth.shape[2], device=truth.device)
    given = places < 0 if inputs.given is None else inputs.given[0, (places + step - 1) // step]
    return Continuation(truth[0], generated, given, is_decoded)
