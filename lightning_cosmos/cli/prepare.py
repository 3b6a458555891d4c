from lightning_cosmos.cli.config_help import answer_help
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.runs.preparing import prepare_run

_NOTES = (
    "Encode --data.root into --data.cache, with the options that `cosmos fit` will have. Run it again to resume, or "
    "after a change. The GPUs of --trainer.devices share the work, as do the ranks under torchrun or srun; by hand, "
    "give --shard I --num_shards N. --device chooses where the encoders run."
)


def main(argv: list[str]) -> None:
    parser = PlainParser("prepare", _NOTES, add_help=False)
    for name, kind in {"shard": int, "num_shards": int, "device": str}.items():
        parser.add_argument(f"--{name}", type=kind, default=None)
    options, rest = parser.parse_known_args(argv)
    prepare_run(answer_help(rest, "prepare", _NOTES), **vars(options))
