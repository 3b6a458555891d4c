import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos import InputError, RunError, storage
from lightning_cosmos.data import EpisodeDataModule, write_episodes
from lightning_cosmos.data.episodes.mixture import Mixture, Pool
from lightning_cosmos.data.stream import computed_order
from tests.data.episodes import builders
from tests.data.episodes.numbered import actions_of, camera_in, code, number_in, state_of

WRITTEN = Path(__file__).with_name("lerobot_written")


def opened(root, **options):
    data = EpisodeDataModule(root, **{"chunk_size": 3, "height": 16, "width": 24, "val_fraction": 0, **options})
    data.setup()
    return data


def samples(data, count=None):
    """By default one epoch's."""
    count = count or len(data.samples_of(data.train_entries["all"], True))
    return [{key: rows[0] for key, rows in batch.items()} for batch in itertools.islice(data.train_dataloader(), count)]


def episode_of(sample):
    return sample["sample_path"].partition("#")[0]


def assert_samples_aligned(data, past=0):
    lengths, seen = {e.number: e.frames for e in data.datasets()[0].episodes}, []
    cameras, robot = range(len(data.robot.cameras)), data.robot
    for sample in samples(data):
        number, t = divmod(int(sample["proprio"][-1, 0]), 100)
        last, earlier = lengths[number] - 1, [max(t - back, 0) for back in range(past, -1, -1)]
        future, pictures = min(t + 3, last), sample["video"].permute(1, 2, 3, 0).numpy()
        expected = [(code(number, frame), camera) for frame in [*earlier, future] for camera in cameras]
        assert [(number_in(picture), camera_in(picture)) for picture in pictures] == expected
        actions, state = actions_of(number, last + 1, robot.action_width), state_of(number, last + 1, robot.state_width)
        assert np.array_equal(sample["actions"], actions[[min(t + k, last) for k in range(3)]])
        assert np.array_equal(sample["proprio"], state[earlier]) and np.array_equal(
            sample["future_proprio"], state[future]
        )
        assert sample["value_function_return"] == pytest.approx(2 * 0.99 ** (last - future) - 1)
        seen.append((number, t))
    assert sorted(seen) == [(number, t) for number in sorted(lengths) for t in range(lengths[number])]


@pytest.mark.parametrize("name", ["v2.1_video", "v2.1_image", "v3.0_video", "v3.0_image"])
@pytest.mark.parametrize("past, memory", [(0, 0), (2, 256)])
def test_every_sample_from_lerobots_writer_is_aligned(name, past, memory):
    assert_samples_aligned(opened(WRITTEN / name, past_frames=past, past_states=past, frame_cache_mb=memory), past)


@pytest.mark.parametrize("write", [builders.write_libero, builders.write_robocasa])
def test_every_sample_from_hdf5_is_aligned(tmp_path, write):
    write(tmp_path)
    assert_samples_aligned(opened(tmp_path, frame_cache_mb=0))


def test_workers_and_s3_give_the_same_stream(tmp_path, bucket):
    root = builders.write_lerobot(tmp_path, version="v3.0")
    for file in filter(Path.is_file, root.rglob("*")):
        storage.copy(file, f"{bucket}/{file.relative_to(root)}")
    expected = samples(opened(root))
    for other in (opened(bucket), opened(root, num_workers=2, frame_cache_mb=0)):
        for ours, theirs in zip(samples(other), expected, strict=True):
            assert ours["sample_seed"] == theirs["sample_seed"] and torch.equal(ours["video"], theirs["video"])


@given(st.integers(1, 300), st.integers(0, 3))
def test_the_computed_order_is_a_permutation(size, epoch):
    assert sorted(computed_order(0, "all", epoch, size, place) for place in range(size)) == list(range(size))


def test_the_computed_order_mixes_and_changes_with_the_epoch():
    first, second = ([computed_order(0, "all", epoch, 5000, place) for place in range(5000)] for epoch in (0, 1))
    assert abs(np.corrcoef([first, second, range(5000), np.roll(first, 1)]) - np.eye(4)).max() < 0.05


def test_smaller_pools_repeat_evenly():
    steps = Counter(
        Mixture([Pool([0, 1], [60, 40], 0.5, False), Pool([2], [20], 0.25, True), Pool([3], [7], 0.25, True)])
    )
    repeats = [{count for step, count in steps.items() if step.episode == episode} for episode in range(4)]
    assert repeats == [{1}, {1}, {2, 3}, {7, 8}] and len(steps) == 127 and steps.total() == 200


def test_rollouts_take_half_and_teach_the_future_and_the_value(tmp_path):
    builders.write_libero(tmp_path, (30, 30, 40))
    for number, success in ((50, True), (51, False), (52, False)):
        builders.write_rollout(tmp_path, number, success=success)
    data = opened(tmp_path)
    drawn = samples(data, 400)
    tried = [sample for sample in drawn if sample["rollout_data_mask"]]
    assert len(tried) == 200 and sum(sample["value_function_return"] == -1 for sample in tried) == 100
    assert all(
        s["world_model_sample_mask"] + 0 + s["value_function_sample_mask"] == s["rollout_data_mask"] for s in drawn
    )
    assert 75 < sum(sample["value_function_sample_mask"] for sample in tried) < 125
    assert data.robot.statistics["actions_max"][0] == code(2, 39) + 0.5  # of the demonstrations alone
    assert not any(sample["rollout_data_mask"] for sample in samples(opened(tmp_path, rollout_fraction=0)))


def test_aloha_has_its_own_split_and_can_reuse_demonstrations(tmp_path):
    data = opened(builders.write_aloha(tmp_path), demonstrations_as_rollouts=True)
    assert len(data.held_out) == 1 and "val/" in next(iter(data.held_out))
    drawn = samples(data)
    assert sum(sample["rollout_data_mask"] for sample in drawn) == 11 and len(drawn) == 22
    assert all(sample["value_function_return"] > 0.9 for sample in drawn)


def test_lerobot_rollouts_need_their_outcomes(tmp_path):
    def episode(success):
        numbers = {"action": np.ones((4, 2)), "observation.state": np.ones((4, 1))}
        return {"camera": np.zeros((4, 8, 8, 3), "u1"), **numbers} | (
            {} if success is None else {"next.success": success}
        )

    write_episodes(tmp_path / "shown", [episode(None)], fps=10)
    write_episodes(tmp_path / "tried", [episode([False] * 3 + [outcome]) for outcome in (True, False)], fps=10)
    drawn = samples(opened(tmp_path / "shown", rollouts=tmp_path / "tried"))
    kinds = Counter((bool(sample["rollout_data_mask"]), bool(sample["value_function_return"] > 0)) for sample in drawn)
    assert kinds == {(False, True): 8, (True, True): 4, (True, False): 4}
    with pytest.raises(InputError, match="does not say whether it succeeded"):
        opened(tmp_path / "tried", rollouts=tmp_path / "shown")
    with pytest.raises(InputError, match="holds a dataset"):
        write_episodes(tmp_path / "shown", [episode(None)], fps=10)
    with pytest.raises(InputError, match="Episode 1 has other features"):
        write_episodes(tmp_path / "mixed", [episode(None), episode([True] * 4)], fps=10)


def test_several_datasets_have_their_weights_and_joint_statistics(tmp_path):
    roots = [builders.write_lerobot(tmp_path / "a", (20, 10)), builders.write_lerobot(tmp_path / "b", (5,), first=7)]
    for weights, share in ((None, 5 / 35), ([1, 3], 3 / 4)):
        data = opened(roots, weights=weights)
        assert np.mean([sample["sample_path"].startswith("1:") for sample in samples(data)]) == share
    actions = np.concatenate([actions_of(0, 20), actions_of(1, 10), actions_of(7, 5)]).astype(float)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(data.robot.statistics[f"actions_{name}"], getattr(actions, name)(0))
    with pytest.raises(InputError, match="Choose features that they share with --data.cameras"):
        opened([roots[0], builders.write_lerobot(tmp_path / "c", cameras=("other",))])
    with pytest.raises(InputError, match="for each of the 2 roots"):
        opened(roots, weights=[1])


def test_validation_holds_out_whole_episodes(tmp_path):
    data = opened(builders.write_lerobot(tmp_path, [6] * 10, dtype="image"), val_fraction=0.3, max_val_samples=12)
    scored = [batch["sample_path"][0] for batch in data.val_dataloader()]
    assert len(set(scored)) == 12 and {name.partition("#")[0] for name in scored} == set(data.held_out)
    trained = {episode_of(sample) for sample in samples(data)}
    assert len(trained) == 7 and len(data.held_out) == 3 and not trained & set(data.held_out)


def test_an_episode_that_goes_bad_gives_way_and_a_lost_dataset_stops_the_run(tmp_path, caplog):
    data = opened(root := builders.write_lerobot(tmp_path / "data", (30, 5, 5)), frame_cache_mb=0)
    next(root.rglob("episode_000000.mp4")).write_bytes(b"damaged")
    assert len({episode_of(sample) for sample in samples(data)}) == 2
    assert caplog.text.count("failed, and another") == 1
    shutil.rmtree(root)
    with pytest.raises(RunError, match="is gone"):
        samples(data)


def test_no_dataset_is_held_out_whole(tmp_path):
    roots = [
        builders.write_lerobot(tmp_path / str(n), [4] * count, dtype="image") for n, count in enumerate((4, 1, 1, 1))
    ]
    assert [":" in name for name in opened(roots, val_fraction=0.5).held_out] == [False, False]


@pytest.mark.parametrize(
    "change, fps, message",
    [({"next.success": True}, 10, "a row for each step"), ({"task": ["a", "a"]}, 10, "one text"), ({}, 0, "fps is 0")],
)
def test_the_writer_checks_before_it_writes(tmp_path, change, fps, message):
    with pytest.raises(InputError, match=message):
        write_episodes(tmp_path, [{"action": np.ones((2, 1))} | change], fps=fps)
    assert not list(tmp_path.iterdir())
