"""Validation at fixed noise levels, in training."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy import stats

from lightning_cosmos import build
from lightning_cosmos.loggers import load_metrics
from tests.commands import column, options
from tests.robots import runs as policies

FIXED = {"model.val_noise_levels": 3, "data.val_seed": 0, "validation.on_start": True}


def validated(config, values):
    """The first row of metrics, with the names and losses of the samples behind it."""
    names, losses = [], []

    def keep(trainer, module, outputs, batch, _):
        if not trainer.global_step:
            names.extend(batch["sample_path"])
            losses.append(outputs["sample_losses"])

    watched = {"trainer.callbacks": LambdaCallback(on_validation_batch_end=keep), "trainer.max_steps": 1}
    trainer, model, data = build(config, values | FIXED | watched)
    trainer.fit(model, datamodule=data)
    return load_metrics(trainer.default_root_dir)[0], names, torch.cat(losses).double().numpy()


def test_step_zero_has_a_loss_for_each_level_and_a_standard_error(tmp_path, capsys):
    row, _, losses = validated("quickstart", options(tmp_path, {"data.val_fraction": 0.4, "preview": None}))
    assert row["global_step"] == 0 and losses.shape == (7, 3)
    assert [row[f"val/loss_level_{n}"] for n in (1, 2, 3)] == pytest.approx(losses.mean(0), rel=1e-5)
    assert (row["val/loss"], row["val/loss_stderr"]) == pytest.approx((losses.mean(), stats.sem(losses.mean(1))), 1e-5)
    assert f"{row['val/loss']:.5g} ± {row['val/loss_stderr']:.2g}" in capsys.readouterr().out
    assert list(column(tmp_path, "val/loss_stderr")) == [0, 1]


def test_a_policys_standard_error_counts_episodes(tmp_path):
    values = policies.SMALL | {"trainer.default_root_dir": str(tmp_path), "data.max_val_samples": 12}
    row, names, losses = validated("policy_quickstart", values | {"data.batch_size": 4})
    in_first = np.array([name.startswith(names[0].split("#")[0] + "#") for name in names])
    assert len({name.split("#")[0] for name in names}) == 2
    assert row["val/loss_stderr"] == pytest.approx(stats.sem([losses[in_first].mean(), losses[~in_first].mean()]), 1e-4)
