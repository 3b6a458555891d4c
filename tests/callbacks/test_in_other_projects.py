"""Habits of other people's projects: saving by hand, compiling, epochs, GANs and the older package name."""

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_cosmos.callbacks import (
    Checkpointer,
    GradClip,
    IterSpeed,
    LossRecord,
    PowerEMA,
    StepProgressBar,
    Validation,
)
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.errors import InputError
from tests.callbacks.test_power_ema import History, closed_form
from tests.toy import Toy, flat_weights, make_trainer, toy_loader

HOOKS = [f"on_validation_{name}" for name in ("start", "epoch_start", "batch_end", "epoch_end", "end")]
HOOKS += ["on_train_batch_end", "on_train_epoch_end", "on_train_end"]


def flat(state):
    return torch.cat([tensor.flatten() for tensor in state.values()]).double()


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
@pytest.mark.parametrize("saver_first", [True, False])
def test_a_checkpoint_from_any_hook_has_the_right_weights_under_each_key(tmp_path, saver_first, precision):
    def saving(hook):
        def save(trainer, *_, **__):
            trainer.save_checkpoint(tmp_path / f"{hook}.ckpt")
            trainer.save_checkpoint(tmp_path / f"{hook}.weights", weights_only=True)

        return save

    history, pair = History(), [LambdaCallback(**{hook: saving(hook) for hook in HOOKS}), PowerEMA()]
    trainer = make_trainer(history, *(pair if saver_first else pair[::-1]), precision=precision)
    trainer.fit(Toy(), toy_loader(32), toy_loader(8))
    average, tolerance = closed_form(history.trained), 1e-5 if precision == "32-true" else 1e-2
    for hook in HOOKS:
        whole, weights = (torch.load(tmp_path / f"{hook}.{kind}", weights_only=True) for kind in ("ckpt", "weights"))
        assert torch.equal(flat(whole["state_dict"]), history.trained[-1]), hook
        assert torch.equal(flat(weights["state_dict"]), history.trained[-1]), hook
        torch.testing.assert_close(flat(whole["ema_state_dict"]), average, rtol=0, atol=1e-5)
    torch.testing.assert_close(history.validated, [average] * 2, rtol=0, atol=tolerance)


def test_weights_saved_inside_applied_are_the_average(tmp_path):
    model, history = Toy(), History()
    trainer = make_trainer(history, ema := PowerEMA())
    trainer.fit(model, toy_loader(32))
    with ema.applied(model):
        trainer.save_checkpoint(tmp_path / "ema.ckpt", weights_only=True)
    stored = torch.load(tmp_path / "ema.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(flat(stored), closed_form(history.trained), rtol=0, atol=1e-5)


class Compiled(Toy):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, disable=False, backend="eager")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k.replace("net.", "net._orig_mod."): v for k, v in checkpoint["state_dict"].items()}


class StripsInItsHook(Compiled):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k.replace("_orig_mod.", ""): v for k, v in checkpoint["state_dict"].items()}


class StripsInItsStateDict(Compiled):
    def state_dict(self):
        return {key.replace("_orig_mod.", ""): value for key, value in super().state_dict().items()}


@pytest.mark.parametrize("kind", [StripsInItsHook, StripsInItsStateDict])
def test_the_average_loads_wherever_a_compiled_models_weights_do(tmp_path, kind):
    trainer = make_trainer(history := History(), PowerEMA())
    trainer.fit(kind(), toy_loader(32))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    for model in (Toy(), kind()):
        make_trainer(history, PowerEMA()).validate(model, toy_loader(4), ckpt_path=path, verbose=False)
    (by_hand := Toy()).load_state_dict(torch.load(path, weights_only=True)["ema_state_dict"])
    seen = [*history.validated, flat_weights(by_hand).double()]
    torch.testing.assert_close(seen, [closed_form(history.trained)] * 3, rtol=0, atol=1e-5)


def test_a_stored_average_that_fits_no_weight_is_named(tmp_path, capsys):
    trainer = make_trainer(PowerEMA())
    trainer.fit(Toy(), toy_loader(8))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["ema_state_dict"] = {f"old.{key}": value for key, value in checkpoint["ema_state_dict"].items()}
    torch.save(checkpoint, path)
    make_trainer(PowerEMA()).validate(Toy(), toy_loader(4), ckpt_path=path, verbose=False)
    assert "no weight named old.net.0.weight" in capsys.readouterr().err


class Validated(Callback):
    def __init__(self):
        self.steps = []

    def on_validation_start(self, trainer, pl_module):
        self.steps.append(trainer.global_step)


@pytest.mark.parametrize(
    "every_n, options, expected",
    [
        (20, {"check_val_every_n_epoch": None, "max_steps": 40}, [20, 40]),
        (20, {"check_val_every_n_epoch": None, "max_epochs": 4}, [20, 28]),
        (4, {"check_val_every_n_epoch": None, "max_steps": 9, "accumulate_grad_batches": 2}, [4, 8, 9]),
        (14, {"max_epochs": 3}, [7, 14, 21]),
        (6, {"check_val_every_n_epoch": None, "val_check_interval": 4, "max_steps": 12}, [4, 6, 8, 12]),
        (0, {"check_val_every_n_epoch": None, "max_epochs": 2}, [7, 14]),
    ],
)
def test_when_validation_runs_with_seven_batches_an_epoch(every_n, options, expected):
    make_trainer(Validation(every_n), seen := Validated(), **options).fit(Toy(), toy_loader(28), toy_loader(4))
    assert seen.steps == expected


def test_an_improving_run_is_not_stopped_by_a_step_that_ends_an_epoch():
    callbacks = Validation(7), LossRecord(), EarlyStopping("val/loss", patience=1)
    trainer = make_trainer(*callbacks, check_val_every_n_epoch=None, max_epochs=3)
    trainer.fit(Toy(lr=0.002), toy_loader(28), toy_loader(28))
    assert trainer.global_step == 21


class Flat(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0)


@pytest.mark.parametrize("by_steps", [True, False])
def test_an_early_stopped_run_stays_stopped_until_its_settings_change(tmp_path, capsys, by_steps):
    def final_step(**settings):
        callbacks = [Checkpointer(4), ModelCheckpoint(tmp_path / "best", monitor="flat"), Validation(4 * by_steps)]
        callbacks += [EarlyStopping("flat", **settings)] if settings else []
        options = {"check_val_every_n_epoch": None} if by_steps else {}
        trainer = make_trainer(*callbacks, max_steps=40, default_root_dir=tmp_path, **options)
        trainer.fit(Flat(), toy_loader(16), toy_loader(4), ckpt_path=find_checkpoint(tmp_path))
        return trainer.global_step

    assert [final_step(patience=2) for _ in range(3)] == [12, 12, 12]
    assert "EarlyStopping on flat has ended this run" in capsys.readouterr().out
    assert [final_step(patience=4), final_step(patience=4), final_step()] == [20, 20, 40]


class GAN(LightningModule):
    """The losses are linear, so the gradient norms are 3 and 40 whatever the weights."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        self.losses = []

    def training_step(self, batch, batch_idx):
        losses = {"g_loss": 3 * self.generator.weight.sum(), "d_loss": 40 * self.critic.weight.sum()}
        for optimizer, loss in zip(self.optimizers(), losses.values(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self.losses.append({key: loss.item() for key, loss in losses.items()})
        return losses

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.generator, self.critic)]


def test_a_gan_gets_both_losses_both_norms_and_an_average_of_its_generator(tmp_path, capsys):
    callbacks = GradClip(), LossRecord(), PowerEMA(modules=["generator"]), StepProgressBar()
    trainer = make_trainer(*callbacks, log_every_n_steps=4)
    trainer.fit(model := GAN(), toy_loader(8))
    row = trainer.logger.rows[4]
    for key in ("g_loss", "d_loss"):
        assert row[f"train/{key}"] == pytest.approx(sum(losses[key] for losses in model.losses) / 2)
    assert f"train/g_loss {row['train/g_loss']:.4g}" in capsys.readouterr().out
    assert [row[f"clip_grad_norm/{key}"] for key in ("optimizer_0", "optimizer_1")] == pytest.approx([3, 40])
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert list(torch.load(tmp_path / "a.ckpt", weights_only=True)["ema_state_dict"]) == ["generator.weight"]
    with pytest.raises(InputError, match="'gen', which has no weights. This model has generator, critic"):
        make_trainer(PowerEMA(modules=["gen"])).fit(GAN(), toy_loader(8))


class Older(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Toy().net

    def training_step(self, batch, batch_idx):
        self.log("mine", 7.0, prog_bar=self.training)
        return (self.net(batch[0]) - batch[1]).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def test_the_pytorch_lightning_package_gets_the_same_figures(tmp_path, capsys):
    def callbacks():
        return [GradClip(), PowerEMA(), LossRecord(), IterSpeed(), Validation(4), StepProgressBar()]

    options = {"max_steps": 8, "log_every_n_steps": 2, "check_val_every_n_epoch": None, "default_root_dir": tmp_path}
    expected = make_trainer(*callbacks(), **options)
    expected.fit(Toy(), toy_loader(), toy_loader(4))
    shown = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Step 8/8, train/loss")]
    options |= {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    older = pytorch_lightning.Trainer(callbacks=callbacks(), **options)
    older.fit(Older(), toy_loader(), toy_loader(4))
    for key in ("train/loss", "val/loss", "clip_grad_norm/global"):
        assert older.callback_metrics[key] == expected.callback_metrics[key]
    assert f"{shown[0].rpartition(', ')[0]}, mine 7" in capsys.readouterr().out


def test_an_iterable_dataset_that_restarts_is_named(tmp_path, capsys):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                yield from toy_loader().dataset

    for steps, warns in ((3, False), (6, True)):
        trainer = make_trainer(Checkpointer(), max_steps=steps, default_root_dir=tmp_path)
        trainer.fit(Toy(), torch.utils.data.DataLoader(Endless(), 4), ckpt_path=find_checkpoint(tmp_path))
        assert ("starts again at its first item, so this epoch's first 3" in capsys.readouterr().err) == warns
