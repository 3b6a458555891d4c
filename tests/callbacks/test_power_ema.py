import pytest
import torch
from lightning.pytorch import Callback

from lightning_cosmos.callbacks import PowerEMA, SamplePreview, Validation
from tests.toy import Toy, flat_weights, make_trainer, toy_loader


class History(Callback):
    def __init__(self):
        self.trained, self.validated = [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_step > self.step:
            self.trained.append(flat_weights(pl_module).double())

    def on_validation_batch_start(self, trainer, pl_module, *_):
        self.validated.append(flat_weights(pl_module).double())


def closed_form(weights, gamma=6.9372):
    """Unrolled, the recurrence gives update k of n the weight (k^(g+1) - (k-1)^(g+1)) / n^(g+1)."""
    power, n = gamma + 1, len(weights)
    return sum((k**power - (k - 1) ** power) / n**power * weight for k, weight in enumerate(weights, 1))


def test_gamma_and_shift():
    assert PowerEMA(0.1).gamma == pytest.approx(6.9372, abs=1e-4)
    assert PowerEMA().beta(0) == 0
    assert PowerEMA(iteration_shift=9).beta(0) == pytest.approx(0.9**7.9372, rel=1e-4)


@pytest.mark.parametrize("precision, tolerance", [("32-true", 1e-5), ("bf16-true", 1e-2)])
def test_validation_and_samples_use_the_average_and_training_does_not(precision, tolerance, tmp_path):
    history, drawn = History(), []

    def draw(module):
        drawn.append(flat_weights(module).double())
        return torch.zeros(1, 3, 2, 2, dtype=torch.uint8)

    # The average comes last on purpose: the order must not matter.
    callbacks = (history, Validation(6), SamplePreview(6, sample_fn=draw), PowerEMA())
    options = {"max_steps": 12, "accumulate_grad_batches": 2, "precision": precision, "default_root_dir": tmp_path}
    model, plain = Toy(), Toy()
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(model, toy_loader(128), toy_loader(4))
    for seen in (history.validated, drawn):
        expected = [closed_form(history.trained[:6]), closed_form(history.trained)]
        torch.testing.assert_close(seen, expected, rtol=0, atol=tolerance)
    make_trainer(**options).fit(plain, toy_loader(128))
    assert torch.equal(flat_weights(model), flat_weights(plain))

    trainer.save_checkpoint(tmp_path / "a.ckpt")
    stored = torch.load(tmp_path / "a.ckpt", weights_only=True)["ema_state_dict"]
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    torch.testing.assert_close(
        torch.cat([t.flatten() for t in stored.values()]).double(), expected[1], rtol=0, atol=1e-5
    )
    later = History()
    make_trainer(later, PowerEMA(), precision=precision).validate(
        Toy(), toy_loader(4), tmp_path / "a.ckpt", verbose=False
    )
    torch.testing.assert_close(later.validated, history.validated[1:], rtol=0, atol=0)


def test_an_error_in_validation_leaves_the_trained_weights():
    class Failing(Toy):
        def validation_step(self, batch, batch_idx):
            raise ZeroDivisionError

    model, history = Failing(), History()
    with pytest.raises(ZeroDivisionError):
        make_trainer(history, PowerEMA(), Validation(5)).fit(model, toy_loader(), toy_loader())
    assert torch.equal(flat_weights(model).double(), history.trained[-1])


def test_the_average_is_not_laid_over_other_weights(tmp_path):
    history, model = History(), Toy()
    trainer = make_trainer(history, PowerEMA(), max_steps=6)
    trainer.fit(model, toy_loader())
    trainer.save_checkpoint(tmp_path / "plain.ckpt", weights_only=True)
    trainer.validate(model, toy_loader(4), tmp_path / "plain.ckpt", verbose=False)
    trainer.validate(Toy(), toy_loader(4), verbose=False)
    torch.testing.assert_close(history.validated, [history.trained[-1], flat_weights(Toy()).double()], rtol=0, atol=0)


def test_a_finished_run_still_has_its_average(tmp_path):
    history = History()
    trainer = make_trainer(history, PowerEMA(), max_steps=6)
    trainer.fit(Toy(), toy_loader())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    model, ema = Toy(), PowerEMA()
    make_trainer(ema, max_steps=6).fit(model, toy_loader(), ckpt_path=tmp_path / "a.ckpt")
    with ema.applied(model):
        torch.testing.assert_close(flat_weights(model).double(), closed_form(history.trained), rtol=0, atol=1e-5)
