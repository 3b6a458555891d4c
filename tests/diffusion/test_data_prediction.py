"""Rectified flow whose network puts out x0, and weights that say what they put out."""

import pytest
import torch

from lightning_cosmos import build
from lightning_cosmos.diffusion import RectifiedFlow
from lightning_cosmos.modules import export_run, load_module
from tests.commands import fit, options

PREDICTIONS = ["velocity", "data"]


def test_a_network_that_knows_the_data_has_no_loss_and_samples_it():
    latents, noise = torch.randn(2, 2, 3, 2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    flow, given_BT = RectifiedFlow(prediction="data"), torch.tensor([[True, False], [False, False]])
    sigma_BT = torch.tensor([[0.2], [0.9]], dtype=torch.float64).expand(2, 2)
    assert flow.losses(lambda x, t: latents, latents, noise, sigma_BT, given_BT)["loss"] < 1e-20
    off_by_one = flow.errors(lambda x, t: latents + 1, latents, noise, sigma_BT, given_BT)["loss"]
    torch.testing.assert_close(off_by_one, ~given_BT / sigma_BT**2)
    torch.testing.assert_close(flow.sample(lambda x, t: latents, noise, latents, given_BT, 20), latents)


def settings(prediction):
    return {"model.objective.prediction": prediction, "trainer.max_steps": 1, "preview": None, "validation": None}


@pytest.mark.parametrize("trained, asked", [PREDICTIONS, PREDICTIONS[::-1]])
def test_weights_keep_their_meaning_whatever_the_config_says(tmp_path, caplog, trained, asked):
    fit(run := tmp_path / "run", settings(trained))
    single = export_run(run, tmp_path / "model.pt")
    assert ("Other programs will take it" in caplog.text) == (trained == "data")
    starts = [{"model.init_from": str(run)}, {"model.pretrained": single}]
    starts.append({"model.pretrained": export_run(single, tmp_path / "diffusers")})
    for start in starts:
        _, module, _ = build("quickstart", options(tmp_path / "next", settings(asked) | start))
        module.configure_model()
        assert module.objective.prediction == trained
    fit(run, settings(asked) | {"trainer.max_steps": 2})
    assert load_module(run).objective.prediction == trained


def test_another_objective_warns(tmp_path, caplog):
    fit(run := tmp_path / "run", settings("data"))
    changes = {"model.objective": "EDM", "model.init_from": str(run)}
    build("quickstart", options(tmp_path / "next", changes))[1].configure_model()
    assert "Under EDM they must relearn" in caplog.text
