import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image

from lightning_cosmos import InputError, RunError
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import EpisodeDataModule
from lightning_cosmos.data.episodes.task_embeddings import read_task_embeddings
from lightning_cosmos.data.episodes.world import CAMERA, STATE
from lightning_cosmos.diffusion import PolicyEDM
from lightning_cosmos.modules import PolicyModule
from lightning_cosmos.networks import HashTextEncoder, PolicyDiT
from lightning_cosmos.robots import Policy, load_policy
from lightning_cosmos.robots.observations import as_batch
from lightning_cosmos.robots.policy import aggregated
from lightning_cosmos.runs import export_run
from tests import tiny_models
from tests.commands import column
from tests.commands import fit as fit_video
from tests.data.episodes import builders
from tests.data.episodes.numbered import pictures_of, state_of
from tests.robots.runs import fit, flags, observation


@pytest.fixture(scope="module")
def policy(run):
    return load_policy(run)


def test_a_prediction_is_the_same_alone_and_in_a_batch(policy):
    alone = policy.predict(observation(1), seed=7)
    assert alone["actions"].shape == (4, 3) and alone["actions"].dtype == np.float32 and 0 <= alone["value"] <= 1
    assert alone["future_pictures"][CAMERA].shape == (16, 16, 3) and alone["future_state"].shape == (3,)
    together = policy.predict_batch([observation(0), observation(1)], seed=[3, 7], imagine=False)[1]
    np.testing.assert_allclose(together["actions"], alone["actions"], atol=1e-5)
    assert not np.allclose(policy.predict(observation(1), seed=8)["actions"], alone["actions"], atol=1e-3)


def test_an_observation_becomes_the_batch_of_training(tmp_path):
    data = EpisodeDataModule(
        builders.write_lerobot(tmp_path, [9], dtype="image"),
        chunk_size=2,
        height=20,
        width=12,
        past_frames=1,
        past_states=2,
        batch_size=9,
    )
    data.setup()
    batch = next(iter(data.train_dataloader()))
    row = batch["proprio"][:, -1, 0].tolist().index(5)
    seen = {camera: pictures_of(0, 9, order)[4:6] for order, camera in enumerate(data.robot.cameras)}
    ours = as_batch([seen | {STATE: state_of(0, 9)[3:6]}], data.robot, None)
    assert torch.equal(ours["video"][0], batch["video"][row, :, :4]) and torch.equal(
        ours["proprio"][0], batch["proprio"][row]
    )
    assert ours["ai_caption"] == batch["ai_caption"][:1]


@pytest.mark.parametrize(
    "change, message",
    [
        ({CAMERA: np.zeros((8, 8, 3))}, r"top is float64 \(8, 8, 3\); give a uint8 picture"),
        ({CAMERA: np.zeros((3, 8, 8), "u1")}, r"top is uint8 \(3, 8, 8\)"),
        ({CAMERA: np.zeros((0, 8, 3), "u1")}, "top is uint8"),
        ({CAMERA: None}, "lacks observation.images.top, a uint8 picture"),
        ({STATE: [1, 2]}, r"state is int64 \(2,\); give 3 finite numbers"),
        ({STATE: [1, 2, 1e300]}, "state holds NaN or infinity"),
        ({STATE: [1, [2], 3]}, "state is no array"),
        ({STATE: ["1", "2", "3"]}, "state is <U1"),
        ({"task": None}, "lacks task, the instruction, such as 'pick up"),
        ({"task": 3}, "task is int"),
    ],
)
def test_a_bad_observation_is_named(policy, change, message):
    with pytest.raises(InputError, match=message):
        policy.predict({key: value for key, value in (observation() | change).items() if value is not None})


def test_no_action_is_ever_nan(run):
    broken = load_policy(run)
    broken.module.net.vector_out.bias.data[1] = float("nan")
    with pytest.raises(RunError, match="NaN or infinity"):
        broken.predict(observation())


def test_planning_takes_the_most_valuable_of_consecutive_seeds(policy):
    scenes = [observation(0), observation(1)]
    for scene, planned in zip(scenes, policy.predict_batch(scenes, seed=5, candidates=4), strict=True):
        drawn = [policy.predict(scene, seed=5 + i) for i in range(4)]
        np.testing.assert_allclose(planned["candidate_values"], [each["value"] for each in drawn], atol=1e-5)
        best = max(drawn, key=lambda each: each["value"])
        np.testing.assert_allclose(planned["actions"], best["actions"], atol=1e-5)
        assert abs(planned["future_pictures"][CAMERA].astype(int) - best["future_pictures"][CAMERA]).max() <= 1


@pytest.mark.parametrize("with_critic", [False, True])
def test_values_are_drawn_again_with_the_action_and_then_the_future_given(run, with_critic):
    actor, calls = load_policy(run, steps=1), []
    judge = load_policy(run, ema=False, steps=1) if with_critic else actor
    judge.module.net.register_forward_pre_hook(
        lambda _, a, k: calls.append((a[0], k["condition_mask"])), with_kwargs=True
    )
    plan = actor.predict(observation(), candidates=2, futures=3, values=5, critic=judge if with_critic else None)
    (with_action, first), (with_future, second) = calls[-2:]
    assert first.tolist() == [[True] * 3 + [False] * 3] * 6 and second.tolist() == [[True] * 5 + [False]] * 30
    best = plan["candidate_values"].argmax()
    for shown in (with_action, with_future):
        chunks = judge.module.frames.vector(shown, "action").unflatten(0, (2, -1))[best]
        np.testing.assert_allclose(chunks, np.broadcast_to(plan["actions"], chunks.shape), atol=1e-5)
    assert len(with_future[:, :, 3].unique(dim=0)) == 6


def test_aggregates():
    values = torch.tensor([[0.0, 0.04, 0.5, 0.7], [0.0, 0.0, 0.05, 0.9]], dtype=torch.float64)
    assert aggregated(values, "average").tolist() == pytest.approx([0.31, 0.2375])
    assert aggregated(values, "lcb").tolist() == pytest.approx(values.numpy().mean(1) - values.numpy().std(1))
    assert aggregated(values, "majority_mean").tolist() == pytest.approx([0.6, 0])


@pytest.mark.parametrize("out", ["export", "shared/mine.pt", "s3"])
def test_an_export_acts_alike_with_the_run_and_the_dataset_deleted(tmp_path, out, request):
    root = builders.write_lerobot(tmp_path / "data", dtype="image")
    run = fit(tmp_path / "run", {"data.root": root, "model.execute_steps": 3, "model.sampler_steps": 2})
    seen = {camera: pictures_of(0, 1)[0] for camera in builders.CAMERAS} | {STATE: [1, 2, 3], "task": "a new task"}
    expected = load_policy(run).predict(seen)
    place = request.getfixturevalue("bucket") if out == "s3" else str(tmp_path / out)
    assert main(["export", str(run), place]) == 0 and main(["export", str(run), place, "--overwrite"]) == 0
    shutil.rmtree(run), shutil.rmtree(root)
    exported = load_policy(place)
    np.testing.assert_equal(exported.predict(seen), expected)
    assert (exported.execute, exported.steps) == (3, 2)


def test_a_damaged_export_and_the_wrong_kind_of_run_are_named(run, tmp_path, capsys):
    export_run(run, tmp_path / "export")
    settings = tmp_path / "export/policy.json"
    whole = json.loads(settings.read_text())
    for text, message in (("{", "policy.json is damaged"), (json.dumps(whole | {"format_version": 2}), "Upgrade")):
        settings.write_text(text)
        with pytest.raises(InputError, match=message):
            load_policy(tmp_path / "export")
    settings.unlink()
    with pytest.raises(InputError, match="has no policy.json"):
        load_policy(tmp_path / "export")
    assert main(["sample", str(run)]) == 2 and "cosmos rollout" in capsys.readouterr().err
    fit_video(tmp_path / "video", {"trainer.max_steps": 1, "preview": None})
    assert main(["rollout", str(tmp_path / "video")]) == 2 and "is no robot policy" in capsys.readouterr().err


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


class HoldsOneThatRuns:
    """A tensor's storage is a second pickle inside the first."""

    def __init__(self, path):
        torch.save(Runs(path), inner := io.BytesIO(), _use_new_zipfile_serialization=False)
        self.data = inner.getvalue()

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


@pytest.mark.parametrize("kind", [Runs, HoldsOneThatRuns])
def test_embeddings_run_no_code(tmp_path, kind):
    (file := tmp_path / "t5_embeddings.pkl").write_bytes(data := pickle.dumps({"task": kind(str(tmp_path / "ran"))}))
    with pytest.raises(InputError, match="Cannot read the embeddings"):
        read_task_embeddings(file)
    assert not (tmp_path / "ran").exists()
    pickle.loads(data)
    assert (tmp_path / "ran").exists()


TASK = "turn on the stove"
TEXT = torch.nn.functional.pad(torch.linspace(-1, 1, 5 * 16).view(1, 5, 16), (0, 0, 0, 507)).bfloat16()
STATISTICS = {"actions_min": [-1.0] * 7, "actions_max": [3.0] * 7, "proprio_min": [0.0] * 9, "proprio_max": [4.0] * 9}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A base pipeline, and a policy in the files of NVIDIA's LIBERO release. Its weights are tiny and random."""
    folder = tmp_path_factory.mktemp("released")
    tiny_models.write_pipeline(folder / "base")
    (folder / "policy").mkdir()
    tiny_models.write_native(folder / "policy/Cosmos-Policy-LIBERO-Predict2-2B.pt", tiny_models.transformer(1))
    (folder / "policy/libero_dataset_statistics.json").write_text(json.dumps(STATISTICS))
    (folder / "policy/libero_t5_embeddings.pkl").write_bytes(pickle.dumps({TASK: TEXT}))
    for part in (folder / "base/transformer/config.json",):
        part.write_text(json.dumps(json.loads(part.read_text()) | {"max_size": [16, 32, 32]}))
    return folder


@torch.no_grad()
def test_a_released_policy_acts_as_the_same_steps_do_in_diffusers(released):
    pictures = {
        name: pictures_of(3, 1, order, (64, 80))[0] for order, name in enumerate(("wrist_image", "primary_image"))
    }
    rope = {"pretrained_rope_scale": [1, 3, 3], "tokenizer": tokenizer_of(released)}
    policy = load_policy(released / "policy", pretrained=released / "base", steps=1, **rope)
    calls = []
    policy.module.net.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0]))
    actions = policy.predict(pictures | {"proprio": np.arange(9), "task": TASK}, imagine=False)["actions"]

    clip, vae = torch.zeros(1, 3, 13, 224, 224), tiny_models.vae()
    for slot, picture in zip((2, 3), pictures.values(), strict=True):
        Image.fromarray(picture).save(jpeg := io.BytesIO(), "JPEG", quality=95)
        crop = torch.tensor(np.array(Image.open(jpeg).resize((224, 224)))[6:218, 6:218]).permute(2, 0, 1)[None].float()
        view = torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True).round()
        clip[:, :, 4 * slot - 3 : 4 * slot + 1] = view[:, :, None]
    mean, std = (torch.tensor(values).view(16, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    x = calls[0].clone()  # for its noise
    x[:, :, :4] = (vae.encode(clip / 127.5 - 1).latent_dist.mean - mean) / std
    x[0, :, 1] = torch.tensor(np.resize(np.arange(9) / 2 - 1, (16, 28, 28)))
    assert x[:, :, 4:].std() == pytest.approx(80 / 81, rel=0.02)
    given, net = (
        torch.arange(9)[None] < 4,
        tiny_models.without_torchvision(tiny_models.transformer(1, max_size=(16, 32, 32))),
    )
    output = tiny_models.call_diffusers(net, x, ~given * 80 / 81, TEXT.float(), given, torch.zeros(1, 1, 28, 28))
    chunk = (x - 80 / 81 * output)[0, :, 4].flatten().view(-1, 16, 7).mean(0)
    np.testing.assert_allclose(actions, (chunk + 1) * 2 - 1, atol=2e-3)


def tokenizer_of(released):
    return {"class_path": "lightning_cosmos.networks.WanTokenizer", "init_args": {"source": str(released / "base")}}


@pytest.mark.parametrize(
    "config, start", [("policy_2b_libero", "base"), ("policy_2b_lora", "base"), ("policy_2b_lora", "policy")]
)
def test_the_2b_configs_train_and_export_in_nvidias_layout(released, tmp_path, config, start):
    released = shutil.copytree(released, tmp_path / "released")
    builders.write_libero(tmp_path / "data")
    builders.write_rollout(tmp_path / "data", 9, success=False)
    options = {"model.pretrained": released / start, "data.root": tmp_path / "data", "data.num_workers": 0}
    options |= {
        f"model.{part}.{k}": v
        for part in ("tokenizer", "text_encoder")
        for k, v in (("source", released / "base"), ("dtype", "float32"))
    }
    options |= {"trainer.accelerator": "cpu", "trainer.precision": "32-true", "trainer.accumulate_grad_batches": 1}
    options |= {"trainer.max_steps": 2, "trainer.log_every_n_steps": 2, "trainer.default_root_dir": tmp_path / "run"}
    options |= {
        "data.height": 32,
        "data.width": 32,
        "data.batch_size": 2,
        "data.max_val_samples": 2,
        "model.compile": False,
    }
    options |= {"model.pretrained_rope_scale": [1, 3, 3]} if start == "policy" else {}
    assert main(["fit", f"--config={config}", *flags(options), "--traceback"]) == 0
    assert np.isfinite(column(tmp_path / "run", "train/loss")[2])

    export_run(tmp_path / "run", tmp_path / "out")
    weights = torch.load(tmp_path / "out/model.pt", weights_only=True)
    names = {name for name in tiny_models.native_state(tiny_models.transformer()) if name.endswith(".weight")}
    assert {name for name in weights if "pos_embedder" not in name} == names
    assert pickle.loads((tmp_path / "out/t5_embeddings.pkl").read_bytes())[TASK].shape == (1, 512, 16)
    statistics = json.loads((tmp_path / "out/dataset_statistics.json").read_text())
    if start == "policy":
        assert statistics == STATISTICS
    else:
        assert set(statistics) == {
            f"{a}_{b}" for a in ("actions", "proprio") for b in ("min", "max", "mean", "std", "median")
        }
    seen = dict.fromkeys(("wrist_image", "primary_image"), pictures_of(1, 1)[0]) | {"proprio": np.ones(9), "task": TASK}
    ours, exported = (load_policy(tmp_path / name).predict(seen) for name in ("run", "out"))
    np.testing.assert_allclose(exported["actions"], ours["actions"], rtol=1e-4, atol=1e-3)
    moved = (released / start).rename(tmp_path / "moved")
    again = load_policy(export_run(tmp_path / "run", tmp_path / "again", pretrained=moved))
    np.testing.assert_array_equal(again.predict(seen)["actions"], exported["actions"])


def test_an_export_as_pretrained_brings_its_settings_but_not_another_encoders_embeddings(run, tmp_path, caplog):
    export_run(run, tmp_path)
    (module := PolicyModule(pretrained=tmp_path)).configure_model()
    np.testing.assert_equal(Policy(module.eval()).predict(observation()), load_policy(run).predict(observation()))
    assert module.execute_steps == 4 and "relearn" not in caplog.text
    other = PolicyModule(pretrained=tmp_path, text_encoder=HashTextEncoder(dim=32, max_length=2), objective=PolicyEDM())
    assert module.texts.known and not other.texts.known and "objective: not as in the policy" in caplog.text


def test_an_export_replaces_no_file_of_a_dataset(run, tmp_path):
    (tmp_path / "dataset_statistics.json").write_text("{}")
    with pytest.raises(InputError, match="dataset_statistics.json exists already"):
        export_run(run, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


class Shifted(PolicyModule):
    def __init__(self, width: int = 2):
        net = PolicyDiT(num_attention_heads=width, attention_head_dim=12, num_layers=1, stem_channels=[4])
        super().__init__(net=net, text_encoder=HashTextEncoder(), objective=Doubled())
        self.shift = torch.nn.Parameter(torch.ones(64))

    def embed(self, captions):
        return super().embed(captions) + self.shift


class Doubled(PolicyEDM):
    def losses(self, *arguments):
        return {"loss": 2 * super().losses(*arguments)["loss"], "own": 1.0}


def test_a_subclass_in_a_plain_trainer_keeps_its_loss_and_exports_its_own_weights(tmp_path):
    module, data = Shifted(3), EpisodeDataModule(chunk_size=2, height=16, width=16, demo_files=3, batch_size=2)
    trainer = Trainer(
        max_steps=4, default_root_dir=tmp_path, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(module, datamodule=data)
    assert module.loss(data.preview_batch(2))["own"] == 1
    module.shift.data += 1
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    exported = load_policy(export_run(tmp_path / "last.ckpt", tmp_path / "export"), device="cpu")
    assert type(exported.module) is Shifted
    torch.testing.assert_close(exported.module.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_policy_whose_samples_learn_one_part_each_offers_only_those(run):
    policy, masks = load_policy(run, mask_loss_for_action_future_state_prediction=True, steps=1), []
    assert list(policy.predict(observation())) == ["actions"]
    net = policy.module.net
    net.register_forward_pre_hook(lambda _, a, k: masks.append(int(k["condition_mask"][0].sum())), with_kwargs=True)
    assert "value" in policy.predict(observation(), candidates=2) and masks == [2, 3, 5]
