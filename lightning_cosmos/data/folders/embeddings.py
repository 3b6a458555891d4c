"""Precomputed text embeddings from pickle, safetensors and npy files. No file can run code."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from lightning_cosmos.data.text_rows import row_fault
from lightning_cosmos.errors import explained
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.reading import UnreadableFile, read_whole

MAX_EMBEDDING_BYTES = 1 << 30  # Predict2.5's 512x100352 take 196 MiB in float32
TENSOR_NAME = "t5_text_embeddings"

_MAX_PICKLE_OPERATIONS = 1000  # a list of one array takes about 50
_SAFETENSORS_TYPES = {"F16": "<f2", "BF16": "<u2", "F32": "<f4", "F64": "<f8"}
_SAVE_AGAIN = "save one tokens x width array of floats as .safetensors or .npy"


def read_embedding(location: Location) -> np.ndarray:
    """One caption's embedding, (tokens, width): float16 if stored so, otherwise float32."""
    readers = {"pickle": _from_pickle, "pkl": _from_pickle, "safetensors": _from_safetensors}
    readers["npy"] = lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    reader = readers.get(str(location).rpartition(".")[2].lower())
    if reader is None:
        raise UnreadableFile(f"not a known kind of embedding file; {_SAVE_AGAIN}")
    with explained(UnreadableFile, "the embedding is damaged", _SAVE_AGAIN):
        array = reader(read_whole(location, MAX_EMBEDDING_BYTES))
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or not array.size or array.dtype.kind != "f":
        raise UnreadableFile(f"the embedding is {array.dtype} with shape {array.shape}; {_SAVE_AGAIN}")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.require(array, np.float16 if array.itemsize == 2 else np.float32, ["C", "W", "A"])
    if not np.isfinite(array).all():
        raise UnreadableFile("the embedding holds NaN or infinity; compute it again in float32 or bfloat16")
    if fault := row_fault(array):
        raise UnreadableFile(fault)
    return array


def _from_safetensors(data: bytes) -> np.ndarray:
    import safetensors

    tensors = {name: tensor for name, tensor in safetensors.deserialize(data) if tensor["dtype"] in _SAFETENSORS_TYPES}
    if len(tensors) != 1 and TENSOR_NAME not in tensors:
        raise UnreadableFile(f"the file holds {len(tensors)} float tensors; keep one, or name it {TENSOR_NAME}")
    tensor = tensors.get(TENSOR_NAME) or next(iter(tensors.values()))
    array = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array


class _Recorded:
    """Stands in for a NumPy function, and only keeps its arguments. NumPy's own trust the state that they get."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    _ADMITTED = frozenset(
        {"numpy.ndarray", "numpy.dtype", "numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer"}
        | {"_codecs.encode"}  # how protocols 0 to 2 spell bytes
    )

    def find_class(self, module: str, name: str) -> type:
        if f"{module}.{name}".replace("._core.", ".core.") not in self._ADMITTED:
            culprit = f"{module}.{name}"[:100]
            raise UnreadableFile(f"the pickle asks for {culprit!r}, but only NumPy arrays are loaded; {_SAVE_AGAIN}")
        return _Recorded


def _from_pickle(data: bytes) -> np.ndarray:
    # The unpickler allocates whatever lengths and memo slots a file claims, so check those first.
    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        if max(count, (argument or 0) if operation.name.endswith("PUT") else 0) > _MAX_PICKLE_OPERATIONS:
            raise UnreadableFile(f"the pickle holds more than an array; {_SAVE_AGAIN}")
    content = _ArrayUnpickler(io.BytesIO(data)).load()
    if isinstance(content, list | tuple) and len(content) == 1:
        content = content[0]
    if not isinstance(content, _Recorded):
        raise UnreadableFile(f"the pickle is not a list of one array; {_SAVE_AGAIN}")
    if content.state is None:  # protocol 5
        buffer, dtype, shape, order = content.arguments[:4]
        if order not in ("C", "F"):
            raise UnreadableFile(f"the pickled array has permuted axes; {_SAVE_AGAIN}")
    else:
        _, shape, dtype, is_fortran, buffer = content.state
        order = "F" if is_fortran else "C"
    if isinstance(buffer, _Recorded):
        buffer = buffer.arguments[0].encode("latin-1")
    if dtype.arguments[0] not in ("f2", "f4", "f8"):
        raise UnreadableFile(f"the pickled array does not hold floats; {_SAVE_AGAIN}")
    byte_order = ">" if dtype.state[1] == ">" else "<"
    return np.frombuffer(buffer, byte_order + dtype.arguments[0]).reshape(shape, order=order)
