import json
import multiprocessing
import os
import signal
import time

import gymnasium
import numpy as np
import pytest
import torch
from scipy import stats

from lightning_cosmos import InputError, RunError
from lightning_cosmos.cli.main import main
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.world import CAMERA, STATE, ReachWorld
from lightning_cosmos.media.frames import probe, read_frames
from lightning_cosmos.robots import Policy, Robot, load_policy, roll_out
from lightning_cosmos.robots.environments import make_environment
from lightning_cosmos.robots.names import Names
from lightning_cosmos.robots.rollouts import wilson_interval
from tests.robots.runs import fit


@pytest.fixture(scope="module")
def policy(run):
    return load_policy(run)


class Counting(gymnasium.Env):
    """Draws into one array, under other names than the policy's. Odd seeds succeed for one step."""

    action_space = gymnasium.spaces.Box(-0.5, 0.5, (3,))
    observation_space = gymnasium.spaces.Dict()

    def reset(self, *, seed=None, options=None):
        self.number, self.t, self.picture = seed, 0, np.zeros((20, 30, 3), "u1")
        return self.observe(), {}

    def observe(self):
        self.picture[:] = 20 * self.t
        return {"pixels": {"front": self.picture}, "agent_pos": np.full(3, self.t)}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        info = {"success": self.t == 2 and self.number % 2}
        return self.observe(), float(action[0]) - abs(self.t - 3), False, self.t == 5 + self.number, info


NAMED = {"rename": {"pixels/front": CAMERA}, "task": "count", "seed": 0}


def test_the_scores_are_those_of_a_plain_loop_however_episodes_are_shared(policy):
    class Still(Policy):
        def predict_batch(self, observations, **options):
            return [{"actions": np.full((4, 3), 0.1 * each[STATE][0])} for each in observations]

    results = roll_out(Still(policy.module, execute=2), Counting, episodes=5, parallel=2, **NAMED)
    assert [episode["steps"] for episode in results["per_episode"]] == [5, 6, 7, 8, 9]
    assert results["success_rate"] == 0.4 and results["mean_best_reward"] == pytest.approx(0.2)
    assert results["per_episode"][0]["return"] == pytest.approx(0.2 + 0.2 + 0.4 - 6)

    one, many = (roll_out(policy, Counting, episodes=5, **NAMED, **how) for how in ({"parallel": 1}, {"workers": 2}))
    returns = [[episode["return"] for episode in each["per_episode"]] for each in (one, many)]
    np.testing.assert_allclose(*returns, atol=1e-4)
    low, high = one["mean_best_reward_interval"]
    assert low < one["mean_best_reward"] < high


def test_past_steps_are_the_real_ones(tmp_path):
    module, seen = load_policy(fit(tmp_path, {"data.past_frames": 1, "data.past_states": 2})).module, []

    class Watched(Policy):
        def predict_batch(self, observations, **options):
            seen.extend(
                ((each[CAMERA][:, 0, 0, 0] // 20).tolist(), each[STATE][:, 0].tolist()) for each in observations
            )
            return super().predict_batch(observations, **options)

    roll_out(Watched(module), Counting, episodes=1, **NAMED)
    assert seen == [([0, 0], [0, 0, 0]), ([3, 4], [2, 3, 4])]


@pytest.mark.parametrize("successes, count", [(0, 10), (7, 50), (200, 200)])
def test_the_interval_is_wilsons(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert wilson_interval(successes / count, count) == pytest.approx(list(expected), abs=1e-6)


def test_the_command_prints_json_and_films_what_happened_above_what_was_imagined(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["rollout", str(run), "--episodes=3", "--max_steps=7", "--candidates=2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["success_rate"] == 0 and results["mean_steps"] == 7 and results["video"] == "rollout-0.mp4"
    video = probe("rollout-0.mp4")
    assert (video.frames, video.height, video.width) == (7, 96 + 2, 3 * (48 + 2))
    assert abs(np.median(read_frames("rollout-0.mp4", [0])[0, :48]) - 27) < 8  # the table


def test_mistakes_are_named(policy, run, capsys):
    with pytest.raises(InputError, match="does not fit this policy.*lacks observation.images.top.*It has pixels/front"):
        roll_out(policy, Counting, task="count")
    with pytest.raises(InputError, match="has no input front"):
        roll_out(policy, Counting, rename={"pixels": "front"})
    with pytest.raises(InputError, match="Cannot make the environment Nowhere-v0"):
        roll_out(policy, "Nowhere-v0", workers=1)

    class Wider(Counting):
        action_space = gymnasium.spaces.Box(-1, 1, (4,))

    class Dying(Counting):
        def step(self, action):
            os._exit(1)

    with pytest.raises(InputError, match=r"actions are \(3,\), and the environment takes Box"):
        roll_out(policy, Wider, **NAMED)
    with pytest.raises(RunError, match="The environment failed"):
        roll_out(policy, Dying, workers=1, **NAMED)
    assert main(["rollout", str(run), "--video=a.avi"]) == 2 and ".mp4 or .gif" in capsys.readouterr().err


def test_names_are_matched_only_where_that_is_clear():
    def found(cameras, *keys):
        robot = Robot(cameras=cameras, state={"observation.state": 2}, action_width=1, chunk_size=1)
        return {name: key for name, key in Names(robot, None).observation({k: k for k in keys}).items() if name != key}

    libero = ("observation/image", "observation/wrist_image", "observation/state", "prompt")
    assert list(found(["images.image", "images.wrist_image"], *libero).values()) == list(libero)
    assert found(["primary_image", "left_wrist_image"], "images/cam_high") == {"primary_image": "images/cam_high"}
    assert found(["front"], "pixels", "agent_pos") == {"front": "pixels", "observation.state": "agent_pos"}
    assert found(["front"], "wrist_image") == found(["a", "b"], "pixels") == found(["a.rgb", "b.rgb"], "rgb") == {}
    with pytest.raises(InputError, match="could each be front"):
        found(["front"], "left/image", "right/image")


def test_the_built_in_world_is_solved_by_its_expert_and_not_by_chance():
    def succeeds(seed, act):
        world = ReachWorld(random := np.random.default_rng(seed))
        return any(world.step(act(world, random)) or world.has_succeeded for _ in range(50))

    assert all(succeeds(seed, lambda world, _: world.expert_action()) for seed in range(100))
    assert sum(succeeds(seed, lambda _, random: random.uniform(-1, 1, 3)) for seed in range(100)) < 10


def test_pusht_is_drawn_as_the_simulator_showed_it_and_rolls_out(tmp_path, capsys):
    env, pictures, states = make_environment("gym_pusht/PushT-v0", {}), [], []
    env.reset(seed=1)
    actions = np.linspace(env.unwrapped.agent.position, env.unwrapped.block.position, 12)
    for action in actions:
        seen, *_, info = env.step(action)
        pictures.append(seen["pixels"]), states.append([*info["pos_agent"], *info["block_pose"]])
    np.savez(tmp_path / "demos.npz", state=states, action=actions, episode_ends=[5, 12])
    assert main(["pusht", str(tmp_path / "demos.npz"), str(tmp_path / "data")]) == 0
    dataset = open_dataset(str(tmp_path / "data"))
    drawn = dataset.pictures(dataset.episodes[1], "observation.image", range(7))
    assert abs(drawn.astype(int) - pictures[5:]).mean() < 0.1 < abs(drawn.astype(int) - pictures[:7]).mean()
    np.testing.assert_allclose(dataset.steps(dataset.episodes[1]).actions, actions[5:], rtol=1e-6)

    fit(tmp_path / "run", {"data.root": tmp_path / "data", "trainer.max_steps": 1})
    capsys.readouterr()
    rollout = ["rollout", str(tmp_path / "run"), "--env=gym_pusht/PushT-v0", "--episodes=2", "--max_steps=5"]
    assert main([*rollout, "--workers=2", "--video_episodes=0"]) == 0
    assert capsys.readouterr().out.startswith("2 episodes: success 0.0% (95% interval 0.0% to 65.8%), mean best")


def changed(**outcome):
    class Changed(Counting):
        def step(self, action):
            observation, reward, ended, cut, info = super().step(action)
            return observation, outcome.get("reward", reward), ended, cut, {"success": outcome.get("success", False)}

    return Changed


@pytest.mark.parametrize(
    "outcome", [{"success": {"task": False}}, {"success": 0.25}, {"success": [0, 1]}, {"reward": np.nan}]
)
def test_an_outcome_that_is_not_plain_is_named(policy, outcome):
    with pytest.raises(InputError, match=f"The environment's {next(iter(outcome))} is"):
        roll_out(policy, changed(**outcome), episodes=1, **NAMED)


def test_an_unusual_simulator_is_scored_and_filmed(policy, tmp_path, caplog):
    class Tensors(changed(reward=torch.ones(1), success=np.ones(1))):
        def observe(self):
            return torch.tensor(self.picture)[None], torch.zeros(3)

        def close(self):
            raise OSError("no display")

    names = {"rename": {"0": CAMERA, "1": STATE}, "task": "", "seed": 0}
    results = roll_out(policy, Tensors, episodes=1, video=tmp_path / "a.gif", **names)
    assert (results["success_rate"], results["mean_return"]) == (1, 5) and (tmp_path / "a.gif").exists()
    assert "did not close" in caplog.text


def test_max_steps_lifts_a_limit_and_a_mistyped_rename_is_not_guessed_around(policy, run, capsys):
    assert roll_out(policy, episodes=1, max_steps=53)["mean_steps"] == 53
    pusht = ["rollout", str(run), "--env=gym_pusht/PushT-v0", "--episodes=1", f"--rename=pxels={CAMERA}"]
    assert main(pusht) == 2 and "lacks observation.images.top" in capsys.readouterr().err


def test_an_interrupt_ends_a_worker_that_is_stuck(policy, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Stuck(Counting):
        def step(self, action):
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(3600)

    before = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        roll_out(policy, Stuck, episodes=1, workers=1, **NAMED)
    assert set(multiprocessing.active_children()) <= before
