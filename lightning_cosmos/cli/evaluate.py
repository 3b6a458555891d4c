import itertools
import json
import os
import sys
from contextlib import redirect_stdout
from typing import Any

from lightning_cosmos import runs
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.errors import require

_ABOUT = (
    "Score runs, checkpoints and base models on the same held-out data and noise, and say which differences are more "
    "than noise. It also takes the --data options of `cosmos fit`, and with a --config its --model options."
)


def _take_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if not word.startswith(("--data.", "--model.")):
            rest.append(word)
            continue
        name, equals, value = word.partition("=")
        overrides[name] = value if equals else next(words, "")
        require(overrides[name] and not overrides[name].startswith("--"), f"{name} needs a value.")
    return rest, overrides


def main(argv: list[str]) -> None:
    parser = PlainParser("evaluate", _ABOUT)
    parser.add_argument("runs", metavar="RUN", nargs="*", help="a run folder, a checkpoint, or a model's weights")
    parser.add_argument("--base", action="store_true", help="also score the model that the first run started from")
    parser.add_argument("--data.root", metavar="DIR", help="other data to score on, or the run's own if it has moved")
    parser.add_argument("--config", action="append", help="take the data and the base from it; it needs no RUN")
    parser.add_argument("--samples", type=int, help="clips to generate; by default 16, and 0 for the loss only")
    parser.add_argument("--given_frames", type=int, help="frames of each clip that a model is shown; by default 1")
    parser.add_argument("--rollout_frames", type=int, help="frames that a world model predicts; by default 32")
    parser.add_argument("--steps", type=int, help="sampler steps; by default each model's own")
    parser.add_argument("--guidance", type=float, help="0 is none; by default each model's own")
    parser.add_argument("--noise_levels", type=int, help="to score the loss at; by default as in validation, or 4")
    parser.add_argument("--seed", type=int, help="of the clips' windows and all noise; by default data.val_seed, or 0")
    parser.add_argument("--features", metavar="MODEL", help="a DINOv2 folder or id; by default facebook/dinov2-small")
    parser.add_argument("--no-features", dest="features", action="store_const", const=None, help="skip its distances")
    parser.add_argument("--no-ema", dest="ema", action="store_false", help="use the plain weights")
    parser.add_argument("--pretrained", help="where the base model is now, if it has moved")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--dtype", help="float32 or bfloat16; by default bfloat16 on a GPU only")
    parser.add_argument("--out", metavar="FILE", help="the page; by default a new evaluation-N.html here")
    parser.add_argument("--json", action="store_true", help="print a list with each model's scores as JSON")
    rest, overrides = _take_overrides(argv)
    options: dict[str, Any] = vars(parser.parse_args(rest))
    as_json, places = options.pop("json", False), options.pop("runs", [])
    options.setdefault("out", next(f for n in itertools.count() if not os.path.exists(f := f"evaluation-{n}.html")))
    with redirect_stdout(sys.stderr):  # only the scores go to a pipe
        results = runs.evaluate_runs(*places, overrides=overrides, **options)
    from lightning_cosmos.evaluation.tables import as_text  # it needs torch, which --help does not

    print(json.dumps(results, indent=1) if as_json else f"\n{as_text(results)}")
