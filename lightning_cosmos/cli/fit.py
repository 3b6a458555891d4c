from argparse import ArgumentParser

from lightning_cosmos.cli.config_help import answer_help
from lightning_cosmos.errors import require
from lightning_cosmos.runs.dry_run.report import dry_run
from lightning_cosmos.runs.jobs import fit_run

_NOTES = (
    "Train a model. Running the same command again resumes it. For example: cosmos fit --config quickstart. With "
    "--dry-run [--gpus N] [--gpu H100] it only estimates the memory and the time, and says what would fit."
)


def main(argv: list[str]) -> None:
    parser = ArgumentParser("cosmos fit", add_help=False, allow_abbrev=False)
    parser.add_argument("--dry-run", "--dry_run", action="store_true")
    parser.add_argument("--gpus", type=int)
    parser.add_argument("--gpu")
    own, args = parser.parse_known_args(answer_help(argv, "fit", _NOTES))
    if own.dry_run:
        require(args, "Say what to estimate: cosmos fit --dry-run --config predict2_2b_lora")
        print(dry_run(args, own.gpus, own.gpu))
        return
    is_plain = own.gpus is None and own.gpu is None
    require(is_plain, "--gpus and --gpu go with --dry-run. To train on several GPUs, set --trainer.devices.")
    fit_run(args)
