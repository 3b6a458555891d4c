import copy

import pytest
import torch

from lightning_cosmos.modules import Muon
from tests.commands import arguments, assert_same_run, fit, run_python

MUON = {"model.optimizer": "lightning_cosmos.modules.Muon", "preview": None}


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_matrices_move_as_under_torchs_muon_and_vectors_as_under_adamw(shape):
    torch.manual_seed(0)
    ours, x, calls = torch.nn.Linear(*shape), torch.randn(64, shape[0]), []
    theirs, start, settings = copy.deepcopy(ours), ours.weight.detach().clone(), {"lr": 0.02, "weight_decay": 0.3}
    optimizers = [
        Muon(ours.parameters(), **settings),
        torch.optim.Muon([theirs.weight], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([theirs.bias], **settings),
    ]
    optimizers[0].register_step_post_hook(lambda *_: calls.append(1))
    for _ in range(5):
        upstream = torch.randn(64, shape[1])
        for layer in (ours, theirs):
            layer.zero_grad()
            layer(x).backward(upstream)
        for optimizer in optimizers:
            optimizer.step()
    assert torch.equal(ours.bias, theirs.bias) and torch.equal(ours.weight.grad, theirs.weight.grad)
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - start).norm()  # torch's works in bfloat16
    assert len(calls) == 5


def test_it_resumes_exactly(tmp_path):
    fit(tmp_path / "whole", MUON)
    for steps in (4, 6):
        fit(tmp_path / "resumed", MUON | {"trainer.max_steps": steps})
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
def test_a_sharded_run_goes_on_on_one_rank_as_if_it_had_begun_there(tmp_path):
    fit(tmp_path / "whole", MUON)
    run_python("-m", "lightning_cosmos", *arguments(tmp_path / "sharded", MUON | {"trainer.max_steps": 4}, "fsdp"))
    fit(tmp_path / "sharded", MUON)
    assert_same_run(tmp_path / "sharded", tmp_path / "whole", 1e-4)
