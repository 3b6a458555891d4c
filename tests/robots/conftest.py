import os
from unittest import mock

import pytest

from tests.robots.runs import fit


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A policy of the built-in world, after a few steps."""
    with mock.patch.dict(os.environ):
        return fit(tmp_path_factory.mktemp("policy"), {"trainer.max_steps": 20, "validation.every_n": 0})
