from dataclasses import dataclass

from lightning_cosmos.diffusion.objective import Objective
from lightning_cosmos.errors import require

AS_PRETRAINED = "pretrained"


@dataclass(kw_only=True)
class SampledObjective(Objective):
    """An objective that also records how its model is sampled, so that a checkpoint holds that too.

    Args:
        sample_as: The released model whose sampler, guidance, steps and negative prompt are the defaults: its name,
            such as `Predict2.5-2B/distilled`, or `pretrained` for the one that the module starts from.
        guidance: The model's own guidance; 0 is none. By default that of `sample_as`, else 7, or 1 on pixels.
        sampling_steps: Its own number of sampler steps. By default that of `sample_as`, else 35.
        negative_prompt: What guidance steers away from. By default that of `sample_as`, else no text.
    """

    sample_as: str | None = None
    guidance: float | None = None
    sampling_steps: int | None = None
    negative_prompt: str | None = None

    def usual(self, setting: str, frames: int | None) -> float | None:
        """What stands for a `guidance` or `sampling_steps` of None with so many frames, if this objective knows."""
        return None

    def _check_sampling(self, sampler: str | None, choices: tuple[str, ...]) -> None:
        name, steps = type(self).__name__, self.sampling_steps
        require(sampler in (None, *choices), f"{name}: sampler is {sampler}; use {', '.join(choices)}.")
        require(steps is None or steps >= 1, f"{name}: sampling_steps is {steps}; use 1 or more.")
