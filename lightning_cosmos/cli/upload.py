import argparse

from lightning_cosmos.cli.plain_parser import PlainParser


def main(argv: list[str]) -> None:
    parser = PlainParser("upload", "Replay a run's config and metrics to W&B.")
    parser.add_argument("run", metavar="RUN", help="a run folder, local or s3://")
    parser.add_argument("--project", help="the W&B project")
    parser.add_argument("--entity", help="the W&B user or team; by default your own")
    parser.add_argument("--train", action=argparse.BooleanOptionalAction, help="send metrics.jsonl")
    parser.add_argument("--eval", action=argparse.BooleanOptionalAction, help="send metrics.eval.jsonl")
    options = parser.parse_args(argv)

    from lightning_cosmos.loggers import upload_run

    print(f"Replayed {upload_run(**vars(options))} rows. If W&B logged offline, `wandb sync` has yet to send them.")
