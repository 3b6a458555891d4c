"""What the package offers to programs and configs, as plain data that two releases can be compared by."""

import argparse
import contextlib
import importlib
import inspect
import io
import re
from unittest import mock

import yaml

from lightning_cosmos.cli.main import COMMANDS, main

PACKAGES = ["", "callbacks", "checkpoints", "data", "diffusion", "loggers", "modules", "networks", "parallel"]


def parameters(function):
    """Name, kind and default of each."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """Public methods and properties that this package defines, on the class or on its bases."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lightning_cosmos")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    values = {name: getattr(kind, name) for name in sorted(names)}
    return {name: parameters(value) if inspect.isroutine(value) else None for name, value in values.items()}


def python_names():
    found = {}
    for package in (f"lightning_cosmos.{name}".rstrip(".") for name in PACKAGES):
        for name in (module := importlib.import_module(package)).__all__:
            value = getattr(module, name)
            is_class = inspect.isclass(value)
            found[f"{package}.{name}"] = {
                "file": f"{value.__module__}.{name}",
                "parameters": parameters(value.__init__ if is_class else value),
                "members": members(value) if is_class else {},
            }
    return found


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(list(arguments))
    return output.getvalue()


def flags(command):
    """Every option that the command's parsers declare, or that its help names."""
    declared, add = set(), argparse.ArgumentParser._add_action

    def record(parser, action):
        declared.update(action.option_strings)
        return add(parser, action)

    with mock.patch.object(argparse.ArgumentParser, "_add_action", record):
        text = printed(command, "--help")
    return sorted({flag for flag in declared | set(re.findall(r"--[a-z][\w.-]*\w", text)) if flag[:2] == "--"})


def flat(config, prefix=""):
    if not isinstance(config, dict):
        return {prefix[:-1]: config}
    return {key: value for name, item in config.items() for key, value in flat(item, f"{prefix}{name}.").items()}


def config_values(name):
    """Every option's value under a shipped config. The trainer's are Lightning's, so only those that are set."""
    values = flat(yaml.safe_load(printed("fit", f"--config={name}", "--print_config")))
    return {key: value for key, value in values.items() if value is not None or not key.startswith("trainer.")}


def surface(configs):
    return {
        "python": python_names(),
        "flags": {command: flags(command) for command in COMMANDS},
        "configs": {name: config_values(name) for name in configs},
    }
