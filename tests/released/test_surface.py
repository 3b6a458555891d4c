"""Programs and configs written against a release keep working. `freeze.py` recorded what each offered."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml
from jsonargparse import ArgumentParser

from lightning_cosmos.runs.arguments import as_option, with_checked_configs
from lightning_cosmos.runs.corrected_configs import with_values_kept
from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "3560f29/surface.json").read_text())
# Values that gave wrong results with the released models, and what they are instead.
FRAME_RATE = {"data.init_args.fps": 16}
NOISE = {"p_mean": 0.0, "p_std": 1.0, "sigma_min": 0.002, "sigma_max": 80.0}
PREDICT2 = {f"model.init_args.objective.init_args.{name}": value for name, value in NOISE.items()} | FRAME_RATE
CORRECTED = {
    "predict2_2b_lora": PREDICT2,
    "predict2_2b_full": PREDICT2,
    "predict2_14b_fsdp": PREDICT2,
    "predict2_5_2b_lora": FRAME_RATE | {"model.init_args.text_encoder": "is gone"},  # it was null, and is a class
}
# A recipe that learns sooner, for the same network and data.
QUICKSTART = {
    "model.init_args.objective.init_args.shift": 6.0,
    "model.init_args.conditioning.init_args.frame_probabilities": [0.8, 0.1, 0.1],
    "model.init_args.scheduler.init_args.cycle_lengths": 1200,
    "model.init_args.scheduler.init_args.f_min": 0.1,
    "model.init_args.optimizer.class_path": "lightning_cosmos.modules.Muon",
    "model.init_args.optimizer.init_args.lr": 0.01,
    "trainer.max_steps": 1200,
}
FROM_THE_START = {"validation.init_args.on_start": True, "preview": "is gone"}  # it was null, and is a class
# Values that change the speed, the memory or what is shown, and no result.
FASTER = dict.fromkeys(CORRECTED, {"model.init_args.activation_checkpointing": "auto"} | FROM_THE_START)
# New options, at the values with which a released run goes on as it did.
NEW = dict.fromkeys(
    CORRECTED, {"--model.objective.sample_as=null", "--model.val_noise_levels=null", "--data.val_seed=null"}
)
CORRECTED["quickstart"], NEW["quickstart"] = QUICKSTART, {"--model.objective.prediction=velocity"}


def assert_takes_the_old_calls(old, new):
    """Each argument keeps its name, place and default, and new ones are optional."""
    positional = [each for each in old if each[1].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional
    assert [each for each in old if each not in new] == []
    assert [each for each in new if each not in old and each[2] is None and not each[1].startswith("VAR")] == []


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_public_name_keeps_its_arguments_and_methods(name):
    old, value = RELEASED["python"][name], pkgutil.resolve_name(name)
    package, _, last = name.rpartition(".")
    assert last in pkgutil.resolve_name(package).__all__
    assert_takes_the_old_calls(
        old["parameters"], surface.parameters(value.__init__ if isinstance(value, type) else value)
    )
    for member, parameters in old["members"].items():
        present = getattr(value, member)
        if parameters is not None:
            assert_takes_the_old_calls(parameters, surface.parameters(present))


@pytest.mark.parametrize("name", [name for name in RELEASED["python"] if name.rpartition(".")[2][0].isupper()])
def test_a_config_can_name_a_class_by_the_file_that_it_was_in(name):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--kind", type=type)
    assert parser.parse_args([f"--kind={RELEASED['python'][name]['file']}"]).kind is pkgutil.resolve_name(name)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(RELEASED["flags"][command]) - set(surface.flags(command)) == set()


@pytest.mark.parametrize("name", RELEASED["configs"])
def test_a_shipped_config_keeps_every_option_and_its_value(name):
    old, new = RELEASED["configs"][name], surface.config_values(name)
    assert {key: new.get(key, "is gone") for key in old} == old | CORRECTED.get(name, {}) | FASTER.get(name, {})


@pytest.mark.parametrize("name", CORRECTED)
def test_a_run_that_started_with_a_corrected_config_keeps_its_values(name, tmp_path):
    old = {key.replace("init_args.", ""): value for key, value in RELEASED["configs"][name].items()}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(old))
    args = with_checked_configs([f"--config={name}", "--data.height=704"])
    assert with_values_kept(args, str(tmp_path)) is None  # it has trained nothing yet
    shutil.copytree(Path(__file__).parent / "3560f29/lora/checkpoints", tmp_path / "checkpoints")
    kept = [as_option(key, old[key]) for key in (key.replace("init_args.", "") for key in CORRECTED[name])]
    first, *between, last = with_values_kept(args, str(tmp_path))
    assert (first, last) == tuple(args) and set(between) == {*kept, *NEW[name]}
    assert "--data.fps=null" not in (with_values_kept([*args, "--data.fps", "24"], str(tmp_path)) or [])
