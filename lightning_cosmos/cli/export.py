from lightning_cosmos import storage
from lightning_cosmos.cli.run_options import parser_for_weights
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.redaction import redact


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

    import torch

    from lightning_cosmos.cli.wiring import quiet_libraries
    from lightning_cosmos.modules import load_module
    from lightning_cosmos.networks import CosmosDiT, export

    quiet_libraries()
    out = storage.normalize(options.out)
    layout = options.format or (
        "nvidia" if out.endswith((".pt", ".pth")) else "lora" if out.endswith(".safetensors") else "diffusers"
    )
    if layout == "lora" and not out.endswith(".safetensors"):
        out = storage.join(out, export.LORA_FILE)
    elif layout == "nvidia" and not out.endswith((".pt", ".pth")):
        out = storage.join(out, "model.pt")
    taken = storage.exists(storage.join(out, "config.json") if layout == "diffusers" else out)
    require(options.overwrite or not taken, f"{out} holds weights already. Choose another place, or add --overwrite.")

    module = load_module(options.run, ema=options.ema, pretrained=options.pretrained)
    if not isinstance(module.net, CosmosDiT):
        raise InputError(f"Only a CosmosDiT can be exported, and this run has a {type(module.net).__name__}.")
    weights = module.net.state_dict()
    if module.lora is not None and layout != "lora":
        weights = module.lora.merge(weights)
    weights = {name: tensor.to(getattr(torch, options.dtype)) for name, tensor in weights.items()}
    if layout == "diffusers":
        export.write_diffusers(weights, module.net.config, out)
    elif layout == "nvidia":
        export.write_native(weights, module.net.config, out)
    elif module.lora is None:
        raise InputError("This run trained all weights, so it has no adapters. Use --format diffusers or nvidia.")
    else:
        export.write_lora(weights, module.lora, out, redact(module.pretrained or ""))
    print(f"Wrote {out}")
    return 0
