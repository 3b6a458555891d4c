"""How long `policy_quickstart` trains, and what it has learned by then.

python -m benchmarks.policy_quickstart          # closed loop in the built-in world, trained and untrained
python -m benchmarks.policy_quickstart DATASET  # the error of its chunks, against that of the mean action
"""

import argparse
import subprocess
import sys
import tempfile
import time

import numpy as np

from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.robots import Policy, load_policy, roll_out
from lightning_cosmos.robots.rollouts import describe_results

EVERY = 5  # steps between the chunks that are scored


def train(run: str, *options: str) -> Policy:
    began, command = time.monotonic(), [sys.executable, "-m", "lightning_cosmos", "fit", "--config=policy_quickstart"]
    subprocess.run([*command, f"--trainer.default_root_dir={run}", *options], check=True, stdout=subprocess.DEVNULL)
    print(f"cosmos fit {' '.join(options)}: {time.monotonic() - began:.0f} s")
    return load_policy(run)


def compare_with_mean_action(policy: Policy, root: str) -> None:
    dataset, predicted, true = open_dataset(root), [], []
    for episode in dataset.episodes:
        (actions, state), steps = dataset.steps(episode), range(0, episode.frames, EVERY)
        columns = {camera: dataset.pictures(episode, camera, steps) for camera in dataset.cameras}
        parts = np.split(state[steps], np.cumsum(list(dataset.state_widths.values()))[:-1], axis=1)
        columns |= dict(zip(dataset.state_widths, parts, strict=False))
        rows = [
            {name: values[n] for name, values in columns.items()} | {"task": episode.task} for n in range(len(steps))
        ]
        predicted += [each["actions"] for each in policy.predict_batch(rows, seed=steps, imagine=False)]
        true += [actions.take(range(t, t + policy.robot.chunk_size), 0, mode="clip") for t in steps]
    errors = np.array(predicted) - true, dataset.action_summary.mean - np.array(true)
    for name, measure in (
        ("mean absolute", lambda e: abs(e).mean()),
        ("root mean square", lambda e: (e**2).mean() ** 0.5),
    ):
        ours, plain = map(measure, errors)
        print(f"{name} error: {ours:.4f}, against {plain:.4f} for the mean action ({ours / plain:.2f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", nargs="?")
    root = parser.parse_args().dataset
    with tempfile.TemporaryDirectory() as folder:
        if root:
            return compare_with_mean_action(train(folder, f"--data.root={root}"), root)
        print("Trained,", describe_results(roll_out(train(f"{folder}/trained"))))
        untrained = train(f"{folder}/untrained", "--trainer.max_steps=1", "--model.optimizer.lr=0")
        print("Untrained,", describe_results(roll_out(untrained)))


if __name__ == "__main__":
    main()
