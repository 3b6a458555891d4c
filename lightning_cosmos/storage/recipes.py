"""Objects as the plain data that a config would give, so that a checkpoint rebuilds them without a pickle."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, Self


class NotDescribable(Exception):
    pass


class Recorded:
    """Notes the arguments that it is made with, so that a subclass needs no code to be stored and rebuilt."""

    _class_path: Any
    made_with: dict[str, Any]  # `...` stands for a value that cannot be described

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self, (_, *names) = super().__new__(cls), inspect.signature(cls.__init__).parameters
        given = {name: _or_ellipsis(value) for name, value in (*zip(names, args, strict=False), *kwargs.items())}
        vars(self).update(_class_path=_or_ellipsis(cls, class_path), made_with=given)  # FSDP will change its class
        return self

    def recipe(self) -> dict[str, Any]:
        return describe({"class_path": self._class_path, "init_args": self.made_with})


def class_path(kind: type) -> str:
    """The public name, where there is one: it outlives a move between files."""
    if "<" in kind.__qualname__:  # defined inside a function
        raise NotDescribable
    package = ".".join(kind.__module__.split(".")[:2])
    public = package.startswith("lightning_cosmos.") and kind.__name__ in getattr(sys.modules[package], "__all__", ())
    return f"{package if public else kind.__module__}.{kind.__qualname__}"


def describe(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, type):
        return class_path(value)
    if isinstance(value, functools.partial) and isinstance(value.func, type) and not value.args:
        kind, arguments = value.func, value.keywords
    elif "__dataclass_fields__" in next(vars(base) for base in type(value).__mro__ if "__init__" in vars(base)):
        kind, arguments = type(value), {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    elif isinstance(value, Recorded):
        return value.recipe()
    else:
        raise NotDescribable
    return {"class_path": class_path(kind), "init_args": describe(arguments)}


def _or_ellipsis(value: Any, as_data: Any = describe) -> Any:
    try:
        return as_data(value)
    except NotDescribable:
        return ...
