import argparse


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("cosmos upload", description="Replay a run's config and metrics to W&B.")
    parser.add_argument("run", metavar="RUN", help="a run folder, local or s3://")
    parser.add_argument("--project", help="the W&B project")
    parser.add_argument("--entity", help="the W&B user or team; by default your own")
    parser.add_argument("--train", action=argparse.BooleanOptionalAction, default=True, help="send metrics.jsonl")
    parser.add_argument("--eval", action=argparse.BooleanOptionalAction, default=True, help="send metrics.eval.jsonl")
    options = parser.parse_args(argv)

    from lightning_cosmos.loggers import upload_run

    print(f"Gave W&B {upload_run(**vars(options))} rows.")
    return 0
