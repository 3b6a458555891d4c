import copy
import math

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_cosmos.callbacks import GradClip
from lightning_cosmos.errors import InputError
from tests.toy import Batches, Scripted, Toy, flat_weights, make_trainer, scripted, toy_data, toy_loader


def plain_loop(model, steps, batch_size, clip_norm):
    """The same training in float64 PyTorch. Returns the norms before clipping."""
    x, y = (tensor.double() for tensor in toy_data())
    optimizer, norms = model.double().configure_optimizers(), []
    for step in range(steps):
        rows = slice(step * batch_size, (step + 1) * batch_size)
        optimizer.zero_grad()
        model.training_step((x[rows], y[rows]), step).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item())
        optimizer.step()
    return norms


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("clip_norm", [0.5, 1e6, math.inf])
def test_matches_plain_pytorch(accumulation, clip_norm):
    model, reference = Toy(), Toy()
    trainer = make_trainer(GradClip(clip_norm), max_steps=4, accumulate_grad_batches=accumulation)
    trainer.fit(model, toy_loader())
    norms = plain_loop(reference, 4, 4 * accumulation, clip_norm)
    torch.testing.assert_close(flat_weights(model), flat_weights(reference).float())
    expected = {2: sum(norms[:2]) / 2, 4: sum(norms[2:]) / 2}
    assert trainer.logger.column("clip_grad_norm/global") == pytest.approx(expected, rel=1e-5)
    assert not trainer.logger.column("clip_grad_norm/image")


@pytest.mark.parametrize("gradient", [1e20, 1e30, 3e38])
def test_a_huge_finite_gradient_is_clipped_not_zeroed(gradient):
    model, trainer = Scripted(), make_trainer(GradClip(0.25), log_every_n_steps=1)
    trainer.fit(model, scripted(("video", 1, 0, gradient)))
    assert model.weight.item() == pytest.approx(-0.25)
    assert trainer.logger.rows[1]["clip_grad_norm/video"] == pytest.approx(gradient)
    assert trainer.logger.rows[1]["clip_grad_norm/nonfinite_steps"] == 0


@pytest.fixture(params=["cpu", "cuda"])
def claimed_device(request):
    """It only picks between plain numbers and scalar tensors, so CPU gradients can take both ways."""
    return torch.device(request.param)


@pytest.mark.parametrize("force_finite", [True, False])
def test_only_the_bad_entries_are_zeroed(force_finite, claimed_device):
    weight = nn.Parameter(torch.zeros(5))
    weight.grad = torch.tensor([3, math.nan, -4, math.inf, -math.inf])
    norm, nonfinite = GradClip(1.0, force_finite).clip(torch.optim.SGD([weight]), claimed_device)
    rest = [0, 0, 0] if force_finite else [math.nan, math.inf, -math.inf]
    torch.testing.assert_close(weight.grad, torch.tensor([0.6, rest[0], -0.8, *rest[1:]]), equal_nan=True)
    assert (norm, nonfinite) == (5, 1)


def test_norms_go_by_the_modality_of_the_whole_step():
    steps = [("images", "images", 2), ("video", "video", 4), ("images", "video", 9), ("video", "video", math.nan)]
    batches = scripted(*((key, 1, 0, gradient) for *keys, gradient in steps for key in keys))
    trainer = make_trainer(GradClip(), log_every_n_steps=4, accumulate_grad_batches=2)
    trainer.fit(Scripted(), batches)
    assert trainer.logger.rows[4] == {
        "clip_grad_norm/image": 2,
        "clip_grad_norm/video": 2,
        "clip_grad_norm/global": 3.75,
        "clip_grad_norm/nonfinite_steps": 1,
        "iteration": 4,
    }


def test_sparse_complex_and_mixed_dtype_gradients(claimed_device):
    table = nn.Embedding(5, 3, sparse=True)
    dtypes = (torch.float64, torch.bfloat16, torch.float16, torch.complex64)
    dense = [nn.Parameter(torch.full((4,), 2.0, dtype=dtype)) for dtype in dtypes]
    (table(torch.tensor([1, 1, 1, 3])).sum() + sum((p * p.conj()).real.sum() for p in dense)).backward()
    unused = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(0))]
    unused[1].grad = torch.ones(0)
    norm = float(GradClip(2.0).clip(torch.optim.SGD([table.weight, *dense, *unused]), claimed_device)[0])
    assert norm == pytest.approx(math.sqrt(3 * 9 + 3 + 4 * 4 * 16))
    assert table.weight.grad.to_dense()[1].tolist() == pytest.approx([3 * 2 / norm] * 3)
    for parameter in dense:
        assert parameter.grad.abs().tolist() == pytest.approx([4 * 2 / norm] * 4, rel=0.01)


class TwoPlayers(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.first, self.second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(self.optimizers(), (10 * self.first.sum(), 0.5 * self.second.sum()), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return torch.tensor(7.0)

    def configure_optimizers(self):
        return torch.optim.SGD([self.first], lr=1.0), torch.optim.SGD([self.second], lr=2.0)


def test_several_optimizers_under_manual_optimization():
    model, trainer = TwoPlayers(), make_trainer(GradClip(), log_every_n_steps=3)
    trainer.fit(model, Batches([0, 1, 2]))
    assert (model.first.item(), model.second.item()) == pytest.approx((-3, -3))
    assert trainer.logger.column("clip_grad_norm/global") == {4: 5.25, 6: 5.25}


class SeenGradients(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.norm = nn.utils.get_total_norm([p.grad for p in pl_module.parameters()]).item()


def half_precision(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled_before_clipping(fused):
    model, seen = Toy(fused=fused), SeenGradients()
    trainer = make_trainer(GradClip(0.5), GradClip(9), seen, plugins=half_precision(64), max_steps=2)
    trainer.fit(model, toy_loader())
    reference = Toy()
    plain_loop(reference, 2, 4, 0.5)
    assert seen.norm == pytest.approx(0.5, rel=1e-4)
    torch.testing.assert_close(flat_weights(model), flat_weights(reference).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_still_sees_and_skips_its_overflows(fused):
    model = Toy(optimizer="AdamW", fused=fused)
    before = flat_weights(copy.deepcopy(model))
    trainer = make_trainer(GradClip(), plugins=half_precision(2.0**40), max_steps=2)
    trainer.fit(model, toy_loader())
    assert trainer.precision_plugin.scaler.get_scale() == 2.0**38
    assert torch.equal(flat_weights(model), before)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(precision):
    seen = SeenGradients()
    make_trainer(GradClip(0.5), seen, precision=precision, max_steps=1).fit(Toy(), toy_loader())
    assert seen.norm == pytest.approx(0.5, rel=0.01)


def test_lightnings_clipping_is_refused_by_name():
    with pytest.raises(InputError, match="GradClip and gradient_clip_val"):
        make_trainer(GradClip(), gradient_clip_val=1.0).fit(Toy(), toy_loader())


@pytest.mark.parametrize("clip_norm", [0, -1, math.nan])
def test_a_useless_norm_is_refused(clip_norm):
    with pytest.raises(InputError, match="clip_norm"):
        GradClip(clip_norm)
