"""Cosmos 3's three modes: the losses, gradients and samples of diffusers' model and pipeline, and whole runs."""

import json
import shutil

import json_numpy
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from lightning_cosmos import InputError
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import EpisodeDataModule, write_episodes
from lightning_cosmos.modules import Cosmos3ActionModule
from lightning_cosmos.modules.actions.action_frames import ActionFrames
from lightning_cosmos.networks import Cosmos3DiT, Cosmos3TextEncoder, Wan22Tokenizer
from lightning_cosmos.robots import Policy, load_policy
from lightning_cosmos.robots.protocols import Protocols
from lightning_cosmos.runs import evaluate_runs, export_run, load_module, sample_run
from tests import tiny_cosmos3
from tests.actions import runs
from tests.commands import column, on_ranks
from tests.post_training import refusal
from tests.robots.runs import observation

MODES = ("forward_dynamics", "inverse_dynamics", "policy")
TASK, FPS, PUSHT = "Pousse le T, s'il te plaît", 10, 4
SMALL = {key: value for key, value in runs.SMALL.items() if not key.startswith("model.net")}
SMALL |= {"trainer.accelerator": "cpu", "trainer.precision": "32-true", "trainer.accumulate_grad_batches": 1}
SMALL |= {"model.compile": False, "model.tokenizer.dtype": "float32", "model.text_encoder.dtype": "float32"}
SMALL |= {"data.height": 32, "data.width": 32, "data.chunk_size": 4, "data.num_workers": 0, "data.max_val_samples": 3}
SMALL |= {"model.objective": "Cosmos3Flow", "model.optimizer.lr": 0.002, "model.val_noise_levels": 1}
SMALL |= {"trainer.max_steps": 4, "checkpoint.every_n": 2, "model.conditioning.text_dropout": 0.5}
SMALL = {"model.objective": SMALL.pop("model.objective"), **SMALL}
OPTIONS = {"config": "action_cosmos3_edge", "small": SMALL}
ON_TWO_RANKS = [*((mode, "ddp") for mode in (*MODES, "frame")), *((mode, "fsdp") for mode in (*MODES, "chunk"))]
ON_TWO_RANKS += [("frame", "context"), ("policy", "context")]


@pytest.fixture(scope="module")
def pipe():
    (made := tiny_cosmos3.pipeline()).set_progress_bar_config(disable=True)
    return made


@pytest.fixture(scope="module")
def base(pipe, tmp_path_factory):
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("edge"))
    return str(folder)


@pytest.fixture(scope="module")
def episode(tmp_path_factory):
    random, root = np.random.default_rng(0), tmp_path_factory.mktemp("episode")
    steps = {"camera": random.integers(256, size=(6, 112, 176, 3), dtype=np.uint8), "task": TASK}
    steps |= {"action": random.uniform(0, 512, (6, 2)), "observation.state": random.normal(5, 2, (6, 3))}
    write_episodes(root, [steps], fps=FPS)
    return root, steps


def module_and_batch(base, root, mode, **options):
    parts = {"tokenizer": Wan22Tokenizer(), "text_encoder": Cosmos3TextEncoder(), "restart_action_layers": False}
    settings = {"domain": "pusht", "tier": 256, "viewpoint": "wrist_view", "normalization": "quantiles"}
    module = Cosmos3ActionModule(mode=mode, pretrained=base, **parts, **settings, **options)
    data = EpisodeDataModule(root, chunk_size=4, height=112, width=176, batch_size=2)
    data.adapt_to(module)
    data.setup()
    module.robot, module.calls = data.robot, []
    module.configure_model()
    module.net.register_forward_pre_hook(lambda _, *call: module.calls.append(call), with_kwargs=True)
    return module.eval(), next(iter(data.val_dataloader()))


def normalised(rows, of):
    low, high = np.quantile(of, [0.01, 0.99], axis=0)
    return torch.tensor(2 * (np.asarray(rows) - low) / (high - low) - 1).float()


def their_condition(mode, video_CTHW, actions=None):
    from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import CosmosActionCondition

    frames = [Image.fromarray(frame) for frame in video_CTHW.permute(1, 2, 3, 0).numpy()]
    seen = {"video": frames} if mode == "inverse_dynamics" else {"image": frames[0]}
    seen |= {"raw_actions": actions} if mode == "forward_dynamics" else {}
    return CosmosActionCondition(mode, 4, "pusht", 256, view_point="wrist_view", **seen)


@pytest.mark.parametrize("mode, state_rows", [*((mode, 0) for mode in MODES), ("policy", 1)])
def test_the_loss_and_its_gradients_are_those_of_diffusers_network(pipe, base, episode, mode, state_rows):
    (root, steps), expected = episode, []
    module, batch = module_and_batch(base, root, mode, use_state=bool(state_rows))
    del batch["other_actions"]
    (loss := module.loss(batch)["loss"]).backward()
    (noisy, sigmas, _), given = module.calls[0]
    ids = pipe.tokenize_prompt(TASK, None, 5, 192, 320, FPS, action_mode=mode, action_view_point="wrist_view")[0]
    frames_given = torch.tensor([True, mode == "inverse_dynamics"])
    rows_given = torch.tensor([True] * state_rows + [mode == "forward_dynamics"] * 4)
    for row, sigma in enumerate(sigmas[:, -1].tolist()):
        whole = their_condition("inverse_dynamics", batch["video"][row])
        with torch.no_grad():
            clean = pipe.prepare_latents(action=whole, device="cpu", dtype=torch.float32)[0][0]
        actions, x, rows = normalised(batch["actions"][row], steps["action"][:-1]), noisy[row], given["actions"][row]
        assert_close(x[:, frames_given], clean[:, frames_given], atol=1e-4, rtol=0)
        assert not rows[state_rows:, 2:].any()
        if state_rows:
            assert_close(rows[:1, :3], normalised(batch["proprio"][row], steps["observation.state"]))
        if mode == "forward_dynamics":
            assert_close(rows[:, :2], actions)
        more = rows, rows_given, torch.tensor(PUSHT), state_rows
        video, moves = tiny_cosmos3.call_diffusers(pipe, ids, x, sigma, frames_given, FPS, *more)
        vision = ((video - (x - clean) / sigma) * ~frames_given[:, None, None]).square().mean()
        errors = (moves[state_rows:, :2] - (rows[state_rows:, :2] - actions) / sigma) * ~rows_given[state_rows:, None]
        expected.append(10 * vision + 10 * errors.square().sum() / (2 * (4 + state_rows)))
    pipe.transformer.zero_grad()
    (expected := sum(expected) / 2).backward()
    assert_close(loss, expected, rtol=2e-5, atol=0)
    for name, weight in module.net.named_parameters():
        theirs = pipe.transformer.get_parameter(name).grad
        assert weight.requires_grad == (theirs is not None and bool(theirs.any())), name
        if weight.requires_grad:
            assert_close(weight.grad, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0, msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_sampling_gives_the_pipelines_pixels_and_actions(pipe, base, episode, mode):
    steps, (module, batch) = episode[1], module_and_batch(base, episode[0], mode, use_state=False)
    video, actions, options = batch["video"][:1], batch["actions"][:1], {"task": TASK, "steps": 3}
    if mode == "forward_dynamics":
        last = module.imagine(video[:, :, 0], actions, **options)[0, :, -1]
    elif mode == "inverse_dynamics":
        ours = module.infer_actions(video, **options)[0]
    else:
        prediction = Policy(module, steps=3).predict({"camera": video[0, :, 0].permute(1, 2, 0), "task": TASK})
        ours, last = prediction["actions"], torch.tensor(prediction["future_pictures"]["camera"]).permute(2, 0, 1)
    (start, *_), given = module.calls[0]
    condition = their_condition(mode, video[0], normalised(actions[0], steps["action"][:-1]))
    noise = {"latents": start} | ({} if mode == "forward_dynamics" else {"action_latents": given["actions"][0]})
    theirs = pipe(TASK, action=condition, fps=FPS, num_inference_steps=3, guidance_scale=1, output_type="pt", **noise)
    if mode != "inverse_dynamics":
        assert_close(last.float(), 255 * theirs.video[-1], atol=0.6, rtol=0)
    if mode != "forward_dynamics":
        assert_close(normalised(ours, steps["action"][:-1]), theirs.action[0], atol=1e-4, rtol=0)


def test_actions_that_overflow_a_latent_frame_take_several():
    frames, video, actions = ActionFrames(2, 5, 3), torch.randn(2, 3, 2, 1, 2), torch.randn(2, 5, 3)
    joined = frames.joined(video, actions)
    assert joined.shape[2] == 5
    assert_close(frames.apart(joined), (video, actions), rtol=0, atol=0)
    mean = (joined.square().mean((1, 3, 4)) * frames.weights(joined, 0, 3.0)).mean()
    assert_close(mean, video.square().mean() + 3 * actions.square().mean())


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    made = {}

    def run_of(mode):
        if mode not in made:
            made[mode] = runs.fit(tmp_path_factory.mktemp(mode), **settings_of(mode, base))
        return made[mode]

    return run_of


def train_on_two_ranks(folder, base):
    for name, layout in ON_TWO_RANKS:
        runs.fit(f"{folder}/{name}-{layout}", **settings_of(name, base), layout=layout)


def settings_of(name, base):
    if name in MODES:
        return {"changes": {"model.pretrained": base, "model.mode": name}, **OPTIONS}
    return {"changes": runs.EVALUATION | {"model.action_form": name}}


@pytest.mark.slow
def test_two_ranks_equal_one_in_every_mode_and_in_both_forms_of_predict2(base, trained, tmp_path):
    """In one job, as starting it takes longer than the runs. `frame` goes on from one rank's checkpoint."""
    runs.fit(tmp_path / "frame-ddp", {"trainer.max_steps": 2})
    on_ranks(2, train_on_two_ranks, tmp_path, base)
    for name, layout in ON_TWO_RANKS:
        runs.assert_same(tmp_path / f"{name}-{layout}", trained(name), () if name in MODES else runs.SCORES, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODES, "chunk"])
def test_every_mode_resumes_exactly(base, trained, tmp_path, mode):
    settings = settings_of(mode, base)
    runs.fit(tmp_path, **settings | {"changes": settings["changes"] | {"trainer.max_steps": 2}})
    runs.fit(tmp_path, **settings)
    runs.assert_same(tmp_path, trained(mode), ())


def test_a_head_without_a_loss_stays_and_the_dynamics_are_scored_and_sampled(base, trained, tmp_path, capsys):
    start = Cosmos3DiT.from_pretrained(base, action_gen=True).state_dict()
    for mode, unused in (("forward_dynamics", "action_proj_out"), ("inverse_dynamics", "proj_out")):
        weights = load_module(trained(mode)).net.state_dict()
        assert {name.split(".")[0] for name in start if torch.equal(start[name], weights[name])} == {unused}
    forward, inverse = (evaluate_runs(trained(m), samples=1, rollout_frames=5, features=None)[0] for m in MODES[:2])
    assert forward["val_loss_other_actions"] != forward["val_loss"] and forward["by_rollout_length"][-1]["frame"] == 5
    assert inverse["action_mae"] > 0 and inverse["val_loss_other_actions"] is None
    assert Image.open(sample_run(trained("forward_dynamics"), tmp_path / "out.png", frames=7)).size == (7 * 64, 32)
    assert "infer_actions" in refusal(capsys, "sample", trained("inverse_dynamics"))
    clip = torch.zeros(2, 3, 7, 32, 32, dtype=torch.uint8)
    assert load_module(trained("inverse_dynamics")).infer_actions(clip).shape == (2, 6, 3)


def test_a_policy_restarts_its_action_layers_and_acts_as_any_other(base, trained, tmp_path, capsys):
    run, name = trained("policy"), "action_proj_out.fc.weight"
    checkpoint, start = load_checkpoint(run), Cosmos3DiT.from_pretrained(base, action_gen=True).state_dict()
    assert torch.cosine_similarity(start[name][0], checkpoint["state_dict"][f"net.{name}"][0], dim=0) < 0.5
    rest, of_actions = checkpoint["optimizer_states"][0]["param_groups"]
    assert of_actions["lr"] == pytest.approx(5 * rest["lr"]) and len(of_actions["params"]) == 5
    parts = [column(run, f"train/{key}")[4] for key in ("vision_loss", "action_loss", "loss")]
    assert parts[0] + parts[1] == pytest.approx(parts[2], rel=1e-5)

    policy = load_policy(run)
    together = policy.predict_batch([observation(0), observation(1)], seed=[5, 6])
    np.testing.assert_allclose(together[1]["actions"], policy.predict(observation(1), seed=6)["actions"], atol=1e-4)
    moved = policy.predict(observation(1) | {"observation.state": [0.0, 0.0, 1.0]}, seed=6)
    assert together[1]["actions"].shape == (4, 3) and not np.allclose(moved["actions"], together[1]["actions"])
    with pytest.raises(InputError, match="Planning needs"):
        policy.predict(observation(), candidates=2)
    (server := Protocols(policy, None, 6, {})).warm_up()
    request = json.dumps({name: np.asarray(value).tolist() for name, value in observation(1).items()})
    reply = json_numpy.loads(server.act(request.encode()))
    np.testing.assert_allclose(reply["actions"], together[1]["actions"], atol=1e-4)
    assert reply["future_image_predictions"]["future_image"].shape == (32, 32, 3)
    capsys.readouterr()
    options = ["--episodes", "2", "--max_steps", "5", "--video", str(tmp_path / "out.gif"), "--json"]
    assert main(["rollout", str(run), *options]) == 0 and json.loads(capsys.readouterr().out)["mean_steps"] == 5


def test_a_lora_policys_export_needs_neither_its_run_nor_its_base(base, tmp_path):
    settings = settings_of("policy", shutil.copytree(base, tmp_path / "base"))["changes"]
    run = runs.fit(tmp_path / "run", settings | {"model.lora.rank": 2, "trainer.max_steps": 2}, **OPTIONS)
    stored = {name.split(".")[1] for name in load_checkpoint(run)["state_dict"] if "lora_" not in name}
    assert stored == {"action_proj_in", "action_proj_out", "action_modality_embed"}
    seen = observation() | {"task": "a task that training never saw"}
    expected = load_policy(run).predict(seen)["actions"]
    export_run(run, tmp_path / "export")
    shutil.rmtree(tmp_path / "base")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    np.testing.assert_allclose(load_policy(moved).predict(seen)["actions"], expected, atol=1e-4)
    export_run(moved, tmp_path / "weights")
    assert not (tmp_path / "weights/policy.json").exists()


def test_an_export_hands_on_its_domain_and_only_a_policy_its_layers(base, tmp_path):
    short = {"trainer.max_steps": 1, "validation.every_n": 0, "checkpoint.every_n": 1}
    chosen = {"model.pretrained": base, "model.domain": "pusht", "model.viewpoint": "wrist_view"}
    world = export_run(runs.fit(tmp_path / "world", short | chosen, **OPTIONS), tmp_path / "world-export")
    run = runs.fit(tmp_path / "policy", short | {"model.pretrained": world, "model.mode": "policy"}, **OPTIONS)
    policy = export_run(run, tmp_path / "policy-export")
    from_world, from_policy = (Cosmos3ActionModule(pretrained=each, mode="policy") for each in (world, policy))
    assert from_world.restart_action_layers and not from_policy.restart_action_layers
    for module in (load_module(run), from_policy):
        assert (module.domain, module.viewpoint) == (PUSHT, "wrist_view")
