"""Programs and configs written against a release keep working. `freeze.py` recorded what each offered."""

import json
import pkgutil
from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "3560f29/surface.json").read_text())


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
    assert {key: new.get(key, "is gone") for key in old} == old
