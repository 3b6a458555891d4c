from lightning_cosmos import runs
from lightning_cosmos.cli.plain_parser import RUN_OR_MODEL, PlainParser
from lightning_cosmos.errors import printable
from lightning_cosmos.storage.redaction import redact


def main(argv: list[str]) -> None:
    parser = PlainParser("export", "Write a run's weights for diffusers, ComfyUI or NVIDIA's code.")
    parser.add_run(RUN_OR_MODEL)
    parser.add_lora()
    parser.add_argument(
        "out", metavar="OUT", help="a folder, or for any format but diffusers also a file; local or s3://"
    )
    parser.add_argument(
        "--format",
        choices=("diffusers", "lora", "nvidia", "comfyui", "kohya"),
        help="the whole network with any adapters merged: diffusers (a folder, the default) or nvidia (.pt); or the "
        "adapters alone (.safetensors): lora (in diffusers' names), comfyui or kohya. A policy's default is nvidia, "
        "or diffusers for Cosmos 3, with all that acting needs",
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="by default float32")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    options = vars(parser.parse_args(argv))
    print(printable(f"Wrote {redact(runs.export_run(**options))}"))
