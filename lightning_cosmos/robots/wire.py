"""Arrays as openpi puts them in msgpack, and as json-numpy puts them in JSON."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_cosmos.errors import InputError, explained, optional_import, require
from lightning_cosmos.robots.names import flattened

_PLAIN_DTYPE = re.compile(r"[<>|=]?[biufUS]\d{1,6}|bool|u?int\d\d?|float\d\d")  # no objects, records or complex numbers


class _Undecoded:
    """An array that is decoded once its field's name is known, for the message if it is damaged."""

    def __init__(self, data: Any, dtype: Any, shape: Any, is_base64: bool = False) -> None:
        self.data, self.dtype, self.shape, self.is_base64 = data, dtype, shape, is_base64

    def decoded(self, name: str) -> Any:
        is_plain = isinstance(self.dtype, str) and _PLAIN_DTYPE.fullmatch(self.dtype)
        require(is_plain, f"{name} has the dtype {self.dtype!r:.40}; send numbers.")
        with explained(InputError, f"{name} is a damaged array", "Its data must have the size of its dtype and shape."):
            data = base64.b64decode(self.data, validate=True) if self.is_base64 else self.data
            array = np.frombuffer(data, self.dtype).reshape(self.shape)
        return array if array.ndim else array.item()


def _fields(request: Any) -> dict[str, Any]:
    require(isinstance(request, Mapping), f"A request must be a map of fields, not {type(request).__name__}.")
    return {k: v.decoded(k) if isinstance(v, _Undecoded) else v for k, v in flattened(request).items()}


def from_msgpack(data: bytes) -> dict[str, Any]:
    def convert(item: dict[Any, Any]) -> Any:
        if b"__ndarray__" in item:
            return _Undecoded(item.get(b"data"), item.get(b"dtype"), item.get(b"shape"))
        return item.get(b"data") if b"__npgeneric__" in item else item

    with explained(InputError, "The request is no msgpack", "Send one map, packed as openpi-client does."):
        return _fields(optional_import("msgpack", "robots").unpackb(data, object_hook=convert))


def to_msgpack(value: Any) -> bytes:
    def convert(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return optional_import("msgpack", "robots").packb(value, default=convert)


def from_json(data: bytes | str) -> dict[str, Any]:
    def convert(item: dict[str, Any]) -> Any:
        return (
            _Undecoded(item["__numpy__"], item.get("dtype"), item.get("shape"), True) if "__numpy__" in item else item
        )

    with explained(InputError, "The request is no JSON", "Send one object."):
        return _fields(json.loads(data, object_hook=convert))


def to_json(value: Any) -> str:
    def convert(array: np.ndarray) -> dict[str, Any]:
        return {"__numpy__": base64.b64encode(array.tobytes()).decode(), "dtype": array.dtype.str, "shape": array.shape}

    return json.dumps(value, default=convert)
