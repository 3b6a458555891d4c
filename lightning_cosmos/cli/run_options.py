import argparse
from typing import Any

from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.errors import InputError, brief


def parser_for_weights(command: str, description: str) -> argparse.ArgumentParser:
    """The options of the commands that read a run's weights."""
    parser = PlainParser(command, description)
    parser.add_argument("run", metavar="RUN", help="a run folder or one checkpoint, local or s3://")
    parser.add_argument("--ema", action=argparse.BooleanOptionalAction, default=True, help="use the averaged weights")
    parser.add_argument("--pretrained", help="where the base model is now, if it has moved")
    return parser


def usable_device(name: str) -> Any:
    import torch

    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # each kind of device fails in its own way
        usable = "cpu or cuda" if torch.cuda.is_available() else "cpu"
        raise InputError(f"There is no device {name} here ({brief(error)[:100]}). Use --device {usable}.") from error
