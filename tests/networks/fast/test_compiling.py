import functools
import os

import pytest
import torch

from lightning_cosmos import internals
from lightning_cosmos.networks.fast.compiling import compiled, keep_compiled_code
from tests.commands import arguments, run_python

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
    keep_compiled_code()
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
