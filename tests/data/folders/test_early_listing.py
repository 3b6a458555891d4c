import multiprocessing
import os
import sys

import pytest

from lightning_cosmos.data.folders import early_listing
from lightning_cosmos.errors import InputError
from lightning_cosmos.runs.configs import likely_data_root
from lightning_cosmos.storage.reading import list_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture
def folders(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text(name)
    before = set(multiprocessing.active_children())
    yield str(tmp_path / "a"), str(tmp_path / "b")
    assert set(multiprocessing.active_children()) <= before


def test_an_early_listing_serves_once(folders, monkeypatch):
    early_listing.start_listing(f"{folders[0]}/")
    monkeypatch.setattr(early_listing, "list_files", lambda root: "listed here")
    assert [early_listing.listing(folders[0]) for _ in range(2)] == [list_files(folders[0]), "listed here"]


def test_a_wrong_guess_or_a_failure_changes_nothing(folders):
    early_listing.start_listing(folders[0])
    assert early_listing.listing(folders[1]) == list_files(folders[1])
    early_listing.start_listing(missing := f"{folders[0]}/missing")
    with pytest.raises(InputError, match="does not exist"):
        early_listing.listing(missing)


def test_the_guess_follows_options_and_configs_in_order(folders, tmp_path):
    a, b = folders
    (config := tmp_path / "mine.yaml").write_text(f"data: {{init_args: {{root: {b}}}}}")
    assert likely_data_root(["--config", "quickstart", f"--data.root={a}", "--config=typo"]) == a
    assert likely_data_root(["--data.root", a, f"--config={config}"]) == b
    os.mkfifo(tmp_path / "pipe")
    assert likely_data_root([f"--config={tmp_path}/pipe", "--config=quickstart", "--data.root=nowhere"]) is None
