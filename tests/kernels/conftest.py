import sys

import pytest
import torch


@pytest.fixture
def launched():
    """The kernels that Triton has run on `device` in this test, as "modulation._forward"."""
    return set()


@pytest.fixture
def device(request, monkeypatch, launched):
    """Where the tensors go for "cuda", for "interpreter" (kernels on the CPU) or for "cpu" (no kernels)."""
    if request.param == "cpu":
        return "cpu"
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("the interpreter leaves patches in Triton that would break compiled kernels")
        if sys.platform != "linux":  # on Linux a missing Triton is an error, so that CI cannot lose these tests
            pytest.importorskip("triton")
        from tests.kernels.interpreter import interpret_kernels

        interpret_kernels(monkeypatch)

    from triton import JITFunction

    run = JITFunction.run

    def run_and_record(kernel, *args, **kwargs):
        launched.add(f"{kernel.fn.__module__.rpartition('.')[2].removesuffix('_triton')}.{kernel.fn.__name__}")
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(JITFunction, "run", run_and_record)
    return "cuda" if request.param == "cuda" else "cpu"
