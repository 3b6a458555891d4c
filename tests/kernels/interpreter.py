"""Runs the kernels on CPU tensors in Triton's interpreter, with stand-ins for what it lacks."""

import functools
import re

import numpy as np
import torch
import triton.language as tl
from triton import JITFunction
from triton.runtime import interpreter

from lightning_cosmos.kernels import (
    channel_norm,
    cross_attention,
    dispatch,
    float8,
    float8_triton,
    gradients,
    joint_attention,
)

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def interpret_kernels(monkeypatch):
    # TRITON_INTERPRET=1 does this, but only if it is set before Triton's first import, which PyTorch may have made.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    run = np.errstate(all="ignore")(lambda kernel, *args, **kwargs: interpreted(kernel.fn).run(*args, **kwargs))
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", lambda f, *args, **kwargs: interpreted(f.fn)(*args, **kwargs))

    for module in (channel_norm, dispatch, float8, gradients):
        monkeypatch.setattr(module, "has_triton", lambda device: True)
    monkeypatch.setattr(cross_attention, "is_hopper", lambda device: True)
    monkeypatch.setattr(joint_attention, "is_hopper", lambda device: True)
    monkeypatch.setattr(float8_triton, "_PEAKS", 2)  # so that a program loops over several blocks of a small matrix

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(tl, "inline_asm_elementwise", pack_float8)

    patch_tensor, binary_op = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(*args):  # a comparison keeps its operands' type, so that broadcasting it makes floats
        result = binary_op(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def patch_tensor_and_index(tensor, scope):  # Triton 3.6 calls int() on a 1-D array, which NumPy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", typed_binary_op)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)


def convert_float(array, source, target, rounding=None):
    """The bits that a GPU gives. The interpreter truncates bfloat16, and in FP8 misrounds and loses NaN."""
    values, dtype = torch.from_numpy(array.copy()).view(TYPES[source.name]).float(), TYPES[target.name]
    if target.is_fp8():
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(BITS[dtype.itemsize]).numpy()


def pack_float8(code, constraints, operands, dtype, is_pure, pack):
    """The PTX of the transposed store, read from its text so that the format and the order of the bytes count."""
    halves = {}
    for kind, name, *places in re.findall(r"cvt\.rn\.satfinite\.(\w+)x2\.f32 (\w+), \$(\d), \$(\d);", code):
        target = {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}[kind]
        high, low = (convert_float(operands[int(place) - 1].handle.data, tl.float32, target) for place in places)
        halves[name] = high.astype(np.uint32) << 8 | low
    low, high = re.search(r"mov\.b32 \$0, \{(\w+), (\w+)\};", code).groups()
    words = halves[high] << 16 | halves[low]
    return tl.tensor(interpreter.TensorHandle(words, dtype), tl.block_type(dtype, list(words.shape)))
