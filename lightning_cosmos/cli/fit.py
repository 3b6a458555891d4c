from lightning_cosmos.cli.config_help import answer_help
from lightning_cosmos.runs.jobs import fit_run

_NOTES = "Train a model. Running the same command again resumes it. For example: cosmos fit --config quickstart"


def main(argv: list[str]) -> None:
    fit_run(answer_help(argv, "fit", _NOTES))
