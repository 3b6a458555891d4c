"""Describing injected parts as plain data, so that a checkpoint can rebuild its module with no pickled object."""

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from jsonargparse import set_parsing_settings
from torch import nn

from lightning_cosmos.diffusion import Conditioning
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.parallel import sharding

set_parsing_settings(subclasses_enabled=[Conditioning])  # a config cannot otherwise name a dataclass's subclass


class NotDescribable(Exception):
    pass


def class_path(kind: type) -> str:
    if "<" in kind.__qualname__:  # defined inside a function
        raise NotDescribable
    # The public name, where there is one: it outlives a move between files.
    package = ".".join(kind.__module__.split(".")[:2])
    public = package.startswith("lightning_cosmos.") and kind.__name__ in getattr(sys.modules[package], "__all__", ())
    return f"{package if public else kind.__module__}.{kind.__qualname__}"


def _own_class(module: nn.Module) -> type:
    """FSDP2 moves the modules that it shards to a subclass."""
    return type(module).__bases__[-1] if module in sharding.fsdp_units(module) else type(module)


def describe(value: Any) -> Any:
    """`value` in the form that a config gives it."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, type):
        kind, arguments = value, {}
    elif isinstance(value, functools.partial) and isinstance(value.func, type) and not value.args:
        kind, arguments = value.func, value.keywords
    elif dataclasses.is_dataclass(value):
        kind, arguments = type(value), {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    elif isinstance(value, CosmosDiT) and _own_class(value) is CosmosDiT:
        kind, arguments = CosmosDiT, value.config
    else:
        raise NotDescribable
    return {"class_path": class_path(kind), "init_args": describe(arguments)}
