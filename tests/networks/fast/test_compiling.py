import copy
import functools
import os

import pytest
import torch

from lightning_cosmos import internals
from lightning_cosmos.kernels import gelu
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.networks.fast import blocks
from lightning_cosmos.networks.fast.compiling import compiled, keep_compiled_code
from lightning_cosmos.networks.fast.path import FastPath
from tests.commands import arguments, run_python
from tests.tiny_models import randomise

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def test_more_than_eight_shapes_are_all_compiled(monkeypatch):
    def backend(graph, inputs):
        shapes.append(inputs[0].shape)
        return graph

    shapes, limit = [], torch._dynamo.config.recompile_limit
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    double = compiled(lambda x: 2 * x)
    assert [double(torch.ones(n)).sum() for n in 2 * [*range(1, 21)]] == 2 * [*range(2, 42, 2)]
    assert len(shapes) == 20 and torch._dynamo.config.recompile_limit == limit


@pytest.mark.parametrize("chosen", [None, "torch's", "own"])
def test_compiled_code_goes_to_our_cache_unless_the_user_chose_a_folder(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(VARIABLE, "own" if chosen == "own" else internals.default_compiler_cache())
    if chosen is None:
        monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv("TRITON_CACHE_DIR", "their kernels")
    keep_compiled_code()
    assert os.environ.pop("TRITON_CACHE_DIR") == "their kernels"
    keep_compiled_code()
    assert os.environ["TRITON_CACHE_DIR"] == f"{os.environ[VARIABLE]}/triton"
    assert os.environ[VARIABLE] == ("own" if chosen == "own" else str(tmp_path / "lightning_cosmos/compiled"))


@pytest.mark.slow
def test_a_resumed_run_compiles_nothing(tmp_path):
    settings = {"model.compile": True, "data.image_fraction": 0, "validation": None, "preview": None}
    script = (
        f"import os, sys; os.environ.pop('{VARIABLE}', None); from lightning_cosmos.cli.main import main; "
        "main(sys.argv[1:]); from torch._dynamo.utils import counters; print(*counters['aot_autograd'])"
    )
    counted = []
    for steps in (1, 2):
        command = arguments(tmp_path / "run", settings | {"trainer.max_steps": steps})
        counted.append(run_python("-c", script, *command, env={"XDG_CACHE_HOME": str(tmp_path)}))
    assert "autograd_cache_miss" in counted[0] and any((tmp_path / "lightning_cosmos/compiled").iterdir())
    assert "autograd_cache_hit" in counted[1] and "_miss" not in counted[1] and "_bypass" not in counted[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recompute", [False, "selective"])
def test_a_compiled_lora_keeps_no_gelu_output_and_follows_float64(monkeypatch, device, recompute):
    sizes = {"num_attention_heads": 1, "num_layers": 1, "text_embed_dim": 16, "adaln_lora_dim": 4}
    model = DiffusionModule(net=CosmosDiT(**sizes), lora=LoRA(rank=8))
    model.configure_model()
    net, hidden = randomise(model, 0).net.to(device), set()
    inputs = [torch.randn(*shape, device=device) for shape in ((1, 16, 2, 6, 10), (1, 2), (1, 5, 16))]

    def note(tensor):
        if tensor.numel() == 30 * 4 * 128:
            hidden.add(tensor.data_ptr())
        return tensor

    def gradients(net, dtype):
        hidden.clear()
        with torch.autocast(device, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            output = net(*(tensor.to(dtype) for tensor in inputs))
        return torch.autograd.grad(output.to(dtype).square().sum(), [p for p in net.parameters() if p.requires_grad])

    expected = gradients(copy.deepcopy(net).double(), torch.float64)
    assert len(hidden) == 2
    monkeypatch.setattr(gelu, "fuses", lambda x: True)  # as on a GPU
    backend = "inductor" if device == "cuda" else "aot_eager"
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(blocks, "_compiled_run", functools.cache(blocks._compiled_run.__wrapped__))
    FastPath(True, recompute, fp8=False, graphs=False).prepare(net, net.repeated_blocks(), torch.device(device))
    for ours, exact in zip(gradients(net, torch.float32), expected, strict=True):
        assert (ours - exact).norm() < 0.05 * exact.norm()
    assert len(hidden) == (0 if recompute else 1)
