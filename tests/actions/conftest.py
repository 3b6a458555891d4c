import os
from unittest import mock

import pytest

from tests.actions.runs import EVALUATION, fit


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A world model of the built-in world, after a few steps."""
    with mock.patch.dict(os.environ):
        return fit(tmp_path_factory.mktemp("world"), EVALUATION)
