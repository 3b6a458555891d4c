import pytest
import torch

from lightning_cosmos import build
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.modules import ActionModule
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.runs import evaluate_runs, export_run, load_module, sample_record, sample_run
from tests import tiny_models
from tests.actions.runs import EVALUATION, SCORES, SMALL, arguments, assert_same, fit
from tests.commands import column
from tests.data.episodes import builders
from tests.data.episodes.test_clips import write_bridge
from tests.networks.predict.test_actions import write_action_model

RELEASED = {key: value for key, value in SMALL.items() if not key.startswith("model.net")}
RELEASED |= {"trainer.accelerator": "cpu", "trainer.precision": "32-true", "trainer.max_steps": 2}
RELEASED |= {"trainer.accumulate_grad_batches": 1, "model.compile": False, "data.num_workers": 0}
RELEASED |= {"data.height": 16, "data.width": 16, "data.chunk_size": 4, "data.max_val_samples": 2}
RELEASED |= {"model.tokenizer.dtype": "float32", "model.val_noise_levels": 1}


def test_a_run_resumes_exactly_and_refuses_another_meaning_of_its_actions(tmp_path, run, capsys):
    fit(tmp_path, {"trainer.max_steps": 3})
    for change, message in (
        ({"data.frame_stride": 2}, "frame_stride was 1"),
        ({"model.normalization": "none"}, "range"),
    ):
        assert main(arguments(tmp_path, change)) == 2 and message in capsys.readouterr().err
    fit(tmp_path, EVALUATION | {"preview": {"num_samples": 2, "steps": 1}})
    assert_same(tmp_path, run, SCORES)
    assert list(tmp_path.glob("samples/*.gif"))


def test_the_other_loss_is_the_loss_with_other_actions_and_a_deaf_model_is_named(run, tmp_path, capsys):
    module, data = load_module(run), build(run / "config.yaml").data
    data.adapt_to(module, str(run))
    data.setup()
    rows = [
        [module.loss({**batch, "actions": batch[key]})["sample_losses"] for key in ("actions", "other_actions")]
        for batch in data.val_dataloader()
    ]
    own, other = (torch.cat(each).mean().item() for each in zip(*rows, strict=True))
    (result,) = evaluate_runs(run, samples=0)
    assert own != pytest.approx(other, rel=2e-5)
    for found in (result["val_loss_other_actions"], column(run, "val/loss_other_actions")[6]):
        assert found == pytest.approx(other, rel=2e-6)
    assert result["against_other_actions"]["val_loss"]["difference"] == pytest.approx(own - other, abs=1e-6)

    fit(tmp_path, {"model.optimizer.lr": 0, "trainer.max_steps": 1})
    assert "hardly follows its actions" in capsys.readouterr().err


def test_a_video_run_is_a_start_and_its_outputs_stay(tmp_path):
    from tests import commands

    commands.fit(tmp_path / "video", {"trainer.max_steps": 2, "preview": None, "validation.every_n": 0})
    video = load_module(tmp_path / "video", ema=False).net
    sizes = {f"model.net.{name}": value for name, value in video.config.items() if value}
    fit(
        tmp_path / "run",
        sizes | {"model.init_from": tmp_path / "video", "model.optimizer.lr": 0, "trainer.max_steps": 1},
    )
    given = torch.randn(1, 3, 3, 8, 8), torch.rand(1, 3), torch.randn(1, 2, 32)
    assert torch.equal(load_module(tmp_path / "run").net(*given, actions=torch.randn(1, 2, 3)), video(*given))


def test_training_on_from_a_world_model_keeps_its_form_or_names_what_differs(tmp_path, capsys):
    first = fit(tmp_path / "first", {"model.action_form": "chunk", "model.normalization": "none"})
    still = {"model.optimizer.lr": 0, "trainer.max_steps": 1, "validation.every_n": 0}
    export_run(first, tmp_path / "export", ema=False)
    second = fit(tmp_path / "second", still | {"model.pretrained": tmp_path / "export"})
    torch.testing.assert_close(*(load_module(each, ema=False).state_dict() for each in (second, first)))
    assert "other settings" not in capsys.readouterr().err

    still |= {"model.init_from": first}
    assert main(arguments(tmp_path / "refused", still)) == 2 and "--model.action_form" in capsys.readouterr().err
    fit(tmp_path / "third", still | {"model.action_form": "chunk"})
    assert "normalization was none and is range" in capsys.readouterr().err


def test_lora_and_fresh_layers_on_predict2_5_export_in_nvidias_layout_with_their_robot(tmp_path):
    base = tiny_models.write_parts(tmp_path / "base", tiny_models.parts_of("Predict2.5"))
    root = builders.write_lerobot(tmp_path / "data", (9, 10, 9), dtype="image")
    settings = {"model.pretrained": base, "model.lora.rank": 2, "data.root": root, "data.frame_stride": 2}
    settings |= {"model.text_encoder.dtype": "float32"}
    for steps in (1, 2):
        run = fit(tmp_path / "run", settings | {"trainer.max_steps": steps}, config="action_2b", small=RELEASED)
    stored = {name.split(".")[1] for name in load_checkpoint(run)["state_dict"] if "lora_" not in name}
    assert stored == {"action_embedder_B_D", "action_embedder_B_3D"}

    file = export_run(run, tmp_path / "export")
    assert torch.load(file)["net.action_embedder_B_3D.fc1.weight"].shape == (128, 4 * 2 * 2)
    first, actions = torch.randint(256, (1, 3, 16, 32), dtype=torch.uint8), 300 * torch.rand(1, 8, 2)
    trained = load_module(run).imagine(first, actions)
    (base / "text_encoder/config.json").unlink()  # the empty caption's embedding is stored
    assert (load_module(tmp_path / "export").imagine(first, actions).int() - trained).abs().max() <= 1
    assert not torch.equal(load_module(run).imagine(first, actions + 500), trained)


def test_nvidias_model_trains_on_and_samples_from_bridge(tmp_path):
    pipeline, root = tiny_models.write_pipeline(tmp_path / "base"), write_bridge(tmp_path / "bridge", steps=14)
    _, layers = write_action_model(file := tmp_path / "model.pt", "chunk")
    settings = {"model.pretrained": file, "model.pretrained_rope_scale": [1, 3, 3], "model.text_encoder": None}
    settings |= {"model.tokenizer.source": pipeline, "model.objective": "EDM", "model.objective.sample_as": None}
    settings |= {"data.root": root, "data.chunk_size": 12, "model.optimizer.lr": 0, "trainer.max_steps": 1}
    module = load_module(fit(tmp_path / "run", settings, config="action_2b", small=RELEASED))
    torch.testing.assert_close(module.net.action_embedder_B_D.state_dict(), layers.action_embedder_B_D.state_dict())
    batch = {"video": torch.zeros(1, 16, 4, 2, 2), "actions": torch.randn(1, 12, 7)}
    inputs = module.model_inputs(batch)
    assert torch.equal(inputs.extra["actions"], batch["actions"]) and not inputs.text.any()
    assert inputs.given.tolist() == [[True, False, False, False]]


def test_nvidias_model_is_sampled_without_a_run(tmp_path, monkeypatch):
    from lightning_cosmos.modules.actions import bridge

    monkeypatch.setitem(bridge._SIZES, (28, "frame"), (16, 32))
    pipeline = tiny_models.write_parts(tmp_path / "base", tiny_models.parts_of("Predict2.5"))
    net = CosmosDiT.from_pretrained(pipeline, action_inputs=28)
    net.write_weights(net.state_dict(), "nvidia", file := str(tmp_path / "model.pt"))
    module, root = load_module(file, pretrained=pipeline), write_bridge(tmp_path / "bridge", steps=14)
    assert type(module) is ActionModule and module.objective.conditional_frame_timestep == -1
    out = sample_run(file, tmp_path / "out.mp4", pretrained=pipeline, data_root=root, steps=1)
    assert (sample_record(out)["episode"], sample_record(out)["guidance"]) == ("val/2", 7)
    options = {"pretrained": pipeline, "samples": 1, "steps": 1, "features": None, "noise_levels": 1}
    (result,) = evaluate_runs(file, overrides={"data.root": root}, **options)
    assert result["val_loss_other_actions"] == result["val_loss"] and result["by_rollout_length"][-1]["frame"] == 13


def test_sizes_that_do_not_fit_are_refused_in_the_datas_words(tmp_path, capsys):
    assert main(arguments(tmp_path, {"data.height": 10})) == 2
    assert "height 10 (nearest: 8 or 12). A clip has 1 + data.chunk_size frames" in capsys.readouterr().err
