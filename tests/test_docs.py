"""The manual's Python examples run, and what it names exists."""

import importlib
import re

import pytest

from tests.commands import REPOSITORY
from tests.toy import Toy, toy_loader

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": Toy(), "loader": toy_loader()}
    exec(EXAMPLES[name], names)
    if ".fit(" in EXAMPLES[name]:
        assert names["trainer"].global_step == names["trainer"].max_steps and list(tmp_path.glob("runs/*/*"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "package", ["", "callbacks", "checkpoints", "data", "diffusion", "loggers", "modules", "networks", "parallel"]
)
def test_everything_public_is_in_the_manual(package):
    manual = "".join(page.read_text() for page in PAGES)
    names = importlib.import_module(f"lightning_cosmos.{package}".rstrip(".")).__all__
    assert [name for name in names if name not in manual] == []
