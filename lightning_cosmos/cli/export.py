from lightning_cosmos import runs
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.errors import printable
from lightning_cosmos.storage.redaction import redact


def main(argv: list[str]) -> None:
    parser = PlainParser("export", "Write a run's weights for diffusers or for NVIDIA's code.")
    parser.add_run()
    parser.add_argument("out", metavar="OUT", help="a folder, or for lora and nvidia also a file; local or s3://")
    parser.add_argument(
        "--format",
        choices=("diffusers", "lora", "nvidia"),
        help="a transformer folder (the default), adapters alone (.safetensors), or NVIDIA's layout (.pt); "
        "diffusers and nvidia have any adapters merged in. A policy's default is nvidia, with all that acting needs",
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="by default float32")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    options = vars(parser.parse_args(argv))
    print(printable(f"Wrote {redact(runs.export_run(**options))}"))
