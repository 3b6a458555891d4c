import argparse
import difflib
import re
from typing import Any, NoReturn

from lightning_cosmos.errors import InputError

RUN_OR_MODEL = "a run folder or one checkpoint, local or s3://; or a model's folder, file or Hugging Face id"


class Once(argparse.Action):
    """For an input that a second one would seem to add to, and would in fact replace."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise InputError(f"{option} is given twice, and takes one value. Run the command once for each.")
        setattr(namespace, self.dest, value)


class PlainParser(argparse.ArgumentParser):
    """For the commands that take no config. A mistake gets one line, not the whole usage."""

    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        # No abbreviations: a later option would make one that works today ambiguous.
        super().__init__(f"cosmos {command}", description=description, add_help=add_help, allow_abbrev=False)
        self.argument_default = argparse.SUPPRESS  # an option that is not given keeps the library's default

    def add_run(self, about: str = "a run folder or one checkpoint, local or s3://") -> None:
        """The options of the commands that read a run's weights."""
        self.add_argument("run", metavar="RUN", help=about)
        self.add_argument("--ema", action=argparse.BooleanOptionalAction, help="use the EMA weights, as by default")
        self.add_argument("--pretrained", help="where the base model and its encoders are, if they have moved")

    def add_lora(self) -> None:
        about = "merge this LoRA file in, in diffusers', peft's, ComfyUI's or kohya's format; repeatable"
        self.add_argument("--lora", action="append", metavar="FILE[:STRENGTH]", help=about)

    def error(self, message: str) -> NoReturn:
        options = re.findall(r"--[\w-]+", self.format_usage())
        hint = f"`{self.prog} --help` lists the options."
        if unknown := re.match(r"unrecognized arguments: ([^\s=]+)", message):
            if not unknown[1].startswith("-"):
                hint = "A caption goes in --prompt, in quotes." if "--prompt" in options else hint
                raise InputError(f"{unknown[1]} belongs to no option. {hint}")
            nearest = difflib.get_close_matches(unknown[1], options, 1)
            raise InputError(f"There is no option {unknown[1]}. {f'Did you mean {nearest[0]}?' if nearest else hint}")
        raise InputError(f"{message[0].upper()}{message[1:]}. {hint}")
