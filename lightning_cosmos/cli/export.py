from lightning_cosmos.cli.run_options import parser_for_weights
from lightning_cosmos.storage.redaction import redact


def main(argv: list[str]) -> int:
    parser = parser_for_weights("export", "Write a run's weights for diffusers or for NVIDIA's code.")
    parser.add_argument("out", metavar="OUT", help="a folder, or for lora and nvidia also a file; local or s3://")
    parser.add_argument(
        "--format",
        choices=("diffusers", "lora", "nvidia"),
        help="a transformer folder (the default), adapters alone (.safetensors), or NVIDIA's layout (.pt); "
        "diffusers and nvidia have any adapters merged in",
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    options = parser.parse_args(argv)

    from lightning_cosmos.modules import export_run
    from lightning_cosmos.runs.wiring import quiet_libraries

    quiet_libraries()
    print(f"Wrote {redact(export_run(**vars(options)))}")
    return 0
