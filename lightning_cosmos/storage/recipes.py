"""Objects as the plain data that a config would give, so that a checkpoint rebuilds them without a pickle."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from jsonargparse import ArgumentParser


class NotDescribable(Exception):
    pass


class Recorded:
    """Notes the arguments that it is made with, so that a subclass needs no code to be stored and rebuilt."""

    _class_path: Any
    made_with: dict[str, Any]  # `...` stands for a value that cannot be described

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self, spec = super().__new__(cls), inspect.getfullargspec(cls.__init__)
        given = dict(zip(spec.args[1:], args, strict=False)) | kwargs
        made_with = {name: _or_ellipsis(value) for name, value in given.items()}
        made_with |= {f"*{spec.varargs}": ...} if len(args) >= len(spec.args) else {}
        vars(self).update(_class_path=_or_ellipsis(cls, class_path), made_with=made_with)  # FSDP will change its class
        return self

    def recipe(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in getattr(self, "__dataclass_fields__", ())}  # as they are now
        present = {name: value for name, value in fields.items() if name in argument_names(type(self))}  # type: ignore[arg-type]
        return describe({"class_path": self._class_path, "init_args": self.made_with | present})


@functools.cache
def argument_names(kind: Any) -> set[str]:
    """Those that a config can give: also the bases', through `**kwargs`, unless the class sets them itself."""
    with suppress(Exception):  # it cannot take an array as a default, for one
        return {name.split(".")[1] for name in ArgumentParser().add_class_arguments(kind, "it", fail_untyped=False)}
    return set(inspect.signature(kind.__init__).parameters)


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
    if isinstance(value, Mapping) and all(type(key) in (bool, int, float, str) for key in value):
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
