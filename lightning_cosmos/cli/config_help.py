"""`--help` of the commands that take configs. The parser's own runs to hundreds of lines, and omits injected parts."""

import inspect
import textwrap
from collections.abc import Sequence

from lightning_cosmos.diffusion import Conditioning
from lightning_cosmos.networks import LoRA
from lightning_cosmos.runs.parse_errors import COMMON_OPTIONS

_CONFIG = {"config NAME_OR_FILE": "repeatable, and the later wins; `cosmos --help` lists the names"}
_MORE = {
    "print_config": "show every value, and stop",
    "data.help, --model.help": "all options of the data, and of the model",
    "PART.help [CLASS]": "those of a part, as in --grad_clip.help or --model.objective.help EDM",
    "help-all": "those of the trainer and the callbacks",
}
_PARSER_PAGES = {
    "--help-all": "--help",
    "--data.help": "--data.help=FolderDataModule",
    "--model.help": "--model.help=DiffusionModule",
}
_WITHOUT_A_PAGE = {"--model.lora.help": LoRA, "--model.conditioning.help": Conditioning}


def answer_help(args: Sequence[str], command: str, notes: str) -> Sequence[str]:
    """Print a page of ours and exit, or return the arguments for the parser."""
    last = args[-1] if args else ""
    if "--help" in args or "-h" in args:
        print(_short_help(command, notes))
    elif last in _WITHOUT_A_PAGE:
        print(inspect.getdoc(_WITHOUT_A_PAGE[last]))
    else:
        return [_PARSER_PAGES[last]] if last in _PARSER_PAGES else args
    raise SystemExit(0)


def _short_help(command: str, notes: str) -> str:
    lines = [f"usage: cosmos {command} --config NAME_OR_FILE [--OPTION VALUE ...]", "", textwrap.fill(notes, 100)]
    for title, rows in (("common options:", _CONFIG | COMMON_OPTIONS), ("more:", _MORE)):
        lines += ["", title, *(f"  --{name:33}{text}" for name, text in rows.items())]
    return "\n".join(lines)
