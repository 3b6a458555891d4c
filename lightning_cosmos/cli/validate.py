from lightning_cosmos.cli.config_help import answer_help
from lightning_cosmos.runs.jobs import validate_run

_NOTES = (
    "Validate a run's newest checkpoint, or --ckpt_path, and add a row to metrics.eval.jsonl. It uses the EMA "
    "weights unless you give --no-ema. "
    "Use `cosmos validate RUN [options]`, or the options that `cosmos fit` had."
)


def main(argv: list[str]) -> None:
    validate_run(answer_help(argv, "validate", _NOTES))
