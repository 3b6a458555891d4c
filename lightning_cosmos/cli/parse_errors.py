"""jsonargparse's complaints, cut down to the cause and the nearest valid name."""

import difflib
import inspect
import re
from collections.abc import Iterable

from lightning_cosmos import callbacks, data, diffusion, loggers, modules, networks, parallel

_UNKNOWN = re.compile(
    r"(?:Key|Option|option|key) '(?P<a>[^']+)' is not (?:expected|accepted)"
    r"|does not accept (?:nested key|option) '(?P<b>[^']+)'"
    r"|[Uu]nrecognized (?:arguments|option): -*(?P<c>[^\s=]+)"
)
_NOISE: tuple[str, ...] = ("Parser key", "Does not validate", "Subtypes", "Errors", "Given value", "Problem with")
_NOISE += ("Expected a <class 'NoneType'>",)


def _argument_names() -> set[str]:
    from torch.optim import AdamW

    packages = (callbacks, data, diffusion, loggers, modules, networks, parallel)
    kinds = [AdamW, *(getattr(package, name) for package in packages for name in package.__all__)]
    return {name for kind in kinds if isinstance(kind, type) for name in inspect.signature(kind).parameters}


def explain(message: str, options: Iterable[str]) -> str:
    """`options` are the dotted names that the parser knows without looking inside injected classes."""
    if match := _UNKNOWN.search(message):
        key = (match["a"] or match["b"] or match["c"]).replace("init_args.", "")
        options = list(options)
        parts = key.split(".")
        groups = {option.partition(".")[0] for option in options}
        words = _argument_names() | {part for option in options for part in option.split(".")}
        wrong = next((part for part in parts if part not in words), None)
        if wrong is None:  # a real name in the wrong place
            nearest = [option for option in options if option.endswith(f".{parts[-1]}")][:1]
        else:
            first = wrong == parts[0] and len(parts) > 1
            found = difflib.get_close_matches(wrong, groups if first else words, 1)
            nearest = [".".join(word if part == wrong else part for part in parts) for word in found]
        hint = f"Did you mean {nearest[0]}?" if nearest else "`cosmos fit --help` lists the options."
        return f"There is no option {key}. {hint}"
    keys = [key.replace("init_args.", "") for key in re.findall(r'Parser key "([^"]+)"', message)]
    lines = [line.strip(" -") for line in message.splitlines() if line.strip()]
    reasons = dict.fromkeys(line for line in lines if not line.startswith(_NOISE))
    given = [line.partition(": ")[2] for line in lines if line.startswith("Given value:")][:1]
    reason = re.sub(r"<class '(.*?)'>", r"\1", "; ".join(list(reasons)[:2] or lines[:1]))[:400]
    value = f" (got {given[0][:80]})" if given and "Got value" not in reason else ""
    return f"{'.'.join(keys)}: {reason}{value}" if keys else f"{reason}{value}"
