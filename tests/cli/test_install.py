import shutil
import subprocess
import sys

import pytest

from tests.commands import REPOSITORY, arguments

pytestmark = pytest.mark.slow


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_runs_in_another_directory(tmp_path, source, monkeypatch):
    checkout = tmp_path / "checkout"
    for name in ("lightning_cosmos", "configs"):
        shutil.copytree(REPOSITORY / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, checkout)
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, checkout)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@localhost", "-C", checkout]
        for step in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
            run(*git, *step)
        package = f"git+file://{checkout}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site", package)
    shutil.rmtree(checkout)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    where = "from lightning_cosmos.runs.configs import *; print(shipped_configs()['quickstart'])"
    assert run(sys.executable, "-c", where, cwd=tmp_path).startswith(f"{tmp_path}/site/lightning_cosmos/configs")
    assert (tmp_path / "site/lightning_cosmos/py.typed").exists()
    assert "Finished at iteration 6" in run(tmp_path / "site/bin/cosmos", *arguments("run"), cwd=tmp_path)
