"""Scorecards of the same samples as plain results, with the differences between them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning_cosmos.errors import require
from lightning_cosmos.evaluation.scorecard import Scorecard
from lightning_cosmos.evaluation.statistics import Estimate
from lightning_cosmos.loggers.rows import to_json

Result = dict[str, Any]


class Score(NamedTuple):
    title: str
    higher_is_better: bool = False


SCORES = {
    "val_loss": Score("Validation loss"),
    "psnr": Score("PSNR (dB)", True),
    "ssim": Score("SSIM", True),
    "dino_frechet": Score("DINOv2 Fréchet distance"),
    "dino_kernel": Score("DINOv2 kernel distance"),
    "action_mae": Score("Action error, absolute"),
    "action_mse": Score("Action error, squared"),
    "first_action_mae": Score("First action's error"),
}
BASELINES = {"psnr": "repeat_psnr", "ssim": "repeat_ssim"}  # repeating the last given frame
OTHER_ACTIONS_LOSS = "val_loss_other_actions"
REFERENCES = (*BASELINES.values(), OTHER_ACTIONS_LOSS)  # what a model's scores are held against
BETTER, WORSE, TIE = "better", "worse", "within noise"
TOO_FEW, NOT_FINITE, NOT_COMPARABLE = "too few files", "not finite", "not comparable"
_ROUNDING = 1e-5  # relative; a merged export differs from its run by about this much, and always the same way


class Entry(NamedTuple):
    about: Mapping[str, Any]  # `run`, and whatever else describes it
    card: Scorecard
    loss_kind: int = 0  # only losses of one kind can be compared


def compare(entries: Sequence[Entry]) -> list[Result]:
    """Each one's scores, and its differences from each one before it."""
    results = []
    for place, (about, card, kind) in enumerate(entries):
        require(
            card.samples == entries[0].card.samples,
            f"{about['run']} and {entries[0].about['run']} did not get the same samples. Mend or remove any file that "
            "failed, and give sizes that both models take, with --data.height, --data.width and --data.buckets.",
        )
        own, result = card.estimates, dict(about)
        result |= {"files": len(card.by_file()), "samples": len(card.samples), "generated": len(card.shown)}
        for name in (*SCORES, *REFERENCES):
            found = own.get(name)
            result |= {name: found and found.value, f"{name}_stderr": found and found.stderr}
        result["against_repeating"] = {n: difference(n, own[n], own[b]) for n, b in BASELINES.items() if b in own}
        other = own.get(OTHER_ACTIONS_LOSS)
        result["against_other_actions"] = {"val_loss": difference("val_loss", own["val_loss"], other)} if other else {}
        result["against"] = [
            {
                name: difference(name, own[name], theirs, name != "val_loss" or kind == earlier.loss_kind)
                for name in SCORES
                if name in own and (theirs := earlier.card.estimates.get(name))
            }
            for earlier in entries[:place]
        ]
        result["by_rollout_length"] = card.by_rollout_length()
        results.append(result | {"by_noise_level": card.by_level(), "by_file": card.by_file(), "notes": card.notes})
    return to_json(results)


def difference(name: str, own: Estimate, other: Estimate, is_comparable: bool = True) -> dict[str, Any]:
    if not is_comparable or own.without.keys() != other.without.keys():
        return {"difference": None, "low": None, "high": None, "verdict": NOT_COMPARABLE}
    gap = own.minus(other)
    low, high = gap.interval
    if not math.isfinite(gap.value):
        verdict = NOT_FINITE
    elif low <= 0 <= high or abs(gap.value) <= _ROUNDING * abs(other.value):
        verdict = TIE
    elif math.isnan(low):
        verdict = TOO_FEW
    else:
        verdict = BETTER if (gap.value > 0) == SCORES[name].higher_is_better else WORSE
    return {"difference": gap.value, "low": low, "high": high, "verdict": verdict}
