"""Write docs/api.md from the signatures and docstrings of the public names. `make docs` runs this.

Signatures are taken from the source text, as the reprs of types and defaults differ between versions of Python.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = "lightning_cosmos"
PACKAGES = ["", "callbacks", "checkpoints", "data", "diffusion", "loggers", "modules", "networks", "parallel"]
PACKAGES += ["robots", "runs"]
PAGE = Path(__file__).with_name("api.md")
WIDTH = 100
INTRODUCTION = """# API reference

Every public class and function, by package. A class lists the methods that it adds, and links to its base for the rest.
For worked examples, see [configuration](configuration.md#from-python) and [extending](extending.md).

`make docs` generates this page from the docstrings, so edit those instead."""

Definition = ast.ClassDef | ast.FunctionDef


class _InlineConstants(ast.NodeTransformer):
    """A default such as `DEFAULT_TIMEOUT` would tell a reader nothing."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self.names.get(node.id) if node.id.isupper() else None
        items = value if isinstance(value, tuple) else [value]
        return ast.Constant(value) if all(isinstance(item, int | float | str) for item in items) else node


@functools.cache
def _definitions(name: str) -> dict[str, Definition]:
    module = sys.modules[name]
    body = _InlineConstants(vars(module)).visit(ast.parse(inspect.getsource(module))).body
    return {node.name: node for node in body if isinstance(node, Definition)}


def _node(value: Any) -> Any:
    return _definitions(value.__module__)[value.__name__]


def _our_bases(kind: type) -> list[type]:
    """The class itself comes first."""
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] == ROOT]


def _methods(kind: type) -> dict[str, ast.FunctionDef]:
    nodes = [node for node in _node(kind).body if isinstance(node, ast.FunctionDef)]
    return {node.name: node for node in reversed(nodes)}  # the first of a name: a property rather than its setter


def _parameter(name: str, annotation: ast.expr | None, default: ast.expr | None = None) -> str:
    typed = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{typed} = {ast.unparse(default)}" if default else typed


def _parameters(function: ast.FunctionDef) -> list[str]:
    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults]
    found = [_parameter(a.arg, a.annotation, default) for a, default in zip(positional, defaults, strict=True)]
    if args.vararg or args.kwonlyargs:
        found.append(_parameter(f"*{args.vararg.arg}", args.vararg.annotation) if args.vararg else "*")
    found += [_parameter(a.arg, a.annotation, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    if args.kwarg:
        found.append(_parameter(f"**{args.kwarg.arg}", args.kwarg.annotation))
    return [each for each in found if each not in ("self", "cls")]


def _field_default(value: ast.expr | None) -> ast.expr | None:
    if not (isinstance(value, ast.Call) and ast.unparse(value.func) in ("field", "dataclasses.field")):
        return value
    options = {keyword.arg: keyword.value for keyword in value.keywords}
    if factory := options.get("default_factory"):
        return factory.body if isinstance(factory, ast.Lambda) else ast.Call(factory, [], [])
    return options.get("default")


def _constructor(kind: type) -> list[str] | None:
    """None if it is another library's."""
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        nodes = [n for base in reversed(_our_bases(kind)) for n in _node(base).body if isinstance(n, ast.AnnAssign)]
        fields = {ast.unparse(node.target): node for node in nodes}
        found: list[str] = []
        make: Any = kind.__new__ if issubclass(kind, tuple) else kind.__init__
        for name, parameter in inspect.signature(make).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in found:
                found.append("*")
            if node := fields.get(name):
                found.append(_parameter(name, node.annotation, _field_default(node.value)))
        return found
    inits = (_methods(base).get("__init__") for base in _our_bases(kind))
    return next((_parameters(init) for init in inits if init), None)


def _signature(name: str, parameters: list[str], returns: ast.expr | None = None) -> str:
    end = f" -> {ast.unparse(returns)}" if returns else ""
    line = f"{name}({', '.join(parameters)}){end}"
    if len(line) > WIDTH:
        line = "".join([f"{name}(\n", *(f"    {each},\n" for each in parameters), f"){end}"])
    return f"```text\n{line}\n```"


def _escaped(text: str) -> str:
    """Outside code spans, Markdown would take these for emphasis or HTML."""
    return re.sub(r"(`[^`]*`)|[*<]", lambda match: match[1] or f"\\{match[0]}", text)


def _docstring(node: Definition) -> Iterator[str]:
    for section in re.split(r"\n\n(?=\S)", ast.get_docstring(node) or ""):
        title, _, rest = section.partition("\n")
        body = textwrap.dedent(rest).strip("\n")
        if title == "Args:":
            rows = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body))
            cells = (f"| `{name}` | {_escaped(text).replace('|', '&#124;')} |" for name, _, text in rows)
            yield "\n".join(["| Argument | Meaning |", "|---|---|", *cells])
        elif title.endswith("::"):
            yield f"{title[:-1]}\n\n```py\n{body}\n```"
        elif section:
            yield _escaped(section)


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def _class(kind: type, public: list[Any]) -> Iterator[str]:
    parent = next((base for base in _our_bases(kind)[1:] if base in public), None)
    if (parameters := _constructor(kind)) is not None:
        yield _signature(kind.__name__, parameters)
    if parent:
        yield f"Subclass of {_link(parent.__name__)}."
    yield from _docstring(_node(kind))
    methods: dict[str, ast.FunctionDef] = {}
    for base in _our_bases(kind):
        if not (parent and issubclass(parent, base)):
            methods = {name: node for name, node in _methods(base).items() if ast.get_docstring(node)} | methods
    for name, node in sorted(methods.items()):
        if not name.startswith("_"):
            yield f"#### `{kind.__name__}.{name}`"
            is_property = any(ast.unparse(each).endswith("property") for each in node.decorator_list)
            yield "A property." if is_property else _signature(name, _parameters(node), node.returns)
            yield from _docstring(node)


def render() -> str:
    packages = [importlib.import_module(f"{ROOT}.{name}".rstrip(".")) for name in PACKAGES]
    exports = {package: {name: getattr(package, name) for name in sorted(package.__all__)} for package in packages}
    public = [value for names in exports.values() for value in names.values()]
    index = [f"| `{package.__name__}` | {', '.join(map(_link, names))} |" for package, names in exports.items()]
    parts = [INTRODUCTION, "\n".join(["| Package | Names |", "|---|---|", *index])]
    for package, names in exports.items():
        parts.append(f"## `{package.__name__}`")
        top = len(parts)
        for name, value in names.items():
            exporters = [each.__name__ for each in packages if exports[each].get(name) is value]
            home = max(exporters, key=f"{value.__module__}.".startswith)
            if home != package.__name__:
                parts.insert(top, f"Also exports {_link(name)}, from `{home}`.")
                continue
            parts.append(f"### `{name}`")
            if isinstance(value, type):
                parts += _class(value, public)
            else:
                node = _node(value)
                parts += [_signature(name, _parameters(node), node.returns), *_docstring(node)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
