"""The manual's examples run and do what it says, its commands parse, and its links lead somewhere."""

import contextlib
import os
import re
import shlex
import sys
import types
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from docs import generate_api
from lightning_cosmos import InputError
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.runs import export_run, load_module
from lightning_cosmos.runs.wiring import CosmosCLI
from tests.commands import REPOSITORY, column
from tests.toy import Toy, toy_loader

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
EXTENDING = REPOSITORY / "docs/extending.md"
PHONE_CLIPS = REPOSITORY / "docs/phone-clips.md"  # test_phone_clips.py runs it
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(page.read_text("utf-8")) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if page not in (EXTENDING, PHONE_CLIPS)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"model": Toy(), "loader": toy_loader()}
    exec(EXAMPLES[name], names)
    if ".fit(" in EXAMPLES[name]:
        assert names["trainer"].global_step == names["trainer"].max_steps and list(tmp_path.glob("runs/*/*"))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """The extending page, run from top to bottom in a module that checkpoints can import its classes from."""
    module, folder = types.ModuleType("extending_page"), tmp_path_factory.mktemp("extending")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        with contextlib.chdir(folder), mock.patch.dict(os.environ):
            for code in blocks(EXTENDING, "python"):
                exec(code, vars(module))
        yield module, folder


@pytest.fixture
def page(extended, monkeypatch):
    monkeypatch.chdir(extended[1])
    return extended[0]


def test_an_own_loss_is_optimized_logged_and_reopened(page):
    loss, l1 = column("runs/huber", "val/loss"), column("runs/huber", "val/l1")
    assert loss[20] < loss[0] and list(column("runs/huber", "train/l1")) == [10, 20]
    assert loss[0] < 0.5 * l1[0]  # Huber's bound, at this delta
    assert load_module("runs/huber").objective == page.HuberFlow(delta=0.5)
    assert page.other_solver.objective.solver == "euler"


def test_an_own_network_learns_and_is_rebuilt_with_its_arguments(page):
    loss, net = column("runs/conv", "val/loss"), load_module("runs/conv").net
    assert loss[20] < loss[0] and type(net) is page.ConvNet and net.stem.out_channels == 16
    assert page.conv_clips.shape == (1, 3, 4, 16, 16)


def test_own_data_resumes_exactly(page):
    for steps in (10, 20):
        page.train("resumed", {"trainer.max_steps": steps}, page.StreamDataModule(page.Pans(), batch_size=4))
    assert column("runs/resumed", "train/loss") == column("runs/pans", "train/loss")
    assert column("runs/pans", "sample_counter")[20] == 80


def test_an_own_callback_logs_at_its_interval(page):
    norms, weights = column("runs/norm", "weight_norm"), load_checkpoint("runs/norm")["state_dict"]
    assert list(norms) == [5, 10, 15, 20]
    assert norms[20] == pytest.approx(torch.cat([each.flatten() for each in weights.values()]).norm().item(), rel=1e-4)


def test_a_camera_input_starts_at_the_released_outputs_and_then_steers(page):
    inputs = torch.randn(1, 3, 2, 8, 8), torch.rand(1, 2), torch.randn(1, 8, 32)
    started = page.CameraDiT.from_pretrained("base")(*inputs, camera=torch.ones(1, 2))
    torch.testing.assert_close(started, CosmosDiT.from_pretrained("base")(*inputs))
    stored = {name for name in load_checkpoint("runs/camera")["state_dict"] if "lora_" not in name}
    assert stored == {"net.camera_embed.weight", "net.camera_embed.bias"}
    assert not torch.equal(page.left, page.right)


def test_own_conditioning_frames_are_kept_and_the_rest_generated(page):
    assert [torch.equal(page.filled[:, :, t], page.video[:, :, t]) for t in range(4)] == [True, False, False, True]
    assert type(load_module("runs/inbetween")) is page.Inbetween


def test_a_model_of_another_kind_reopens_with_its_arguments(page):
    torch.testing.assert_close(page.regressor.state_dict(), page.trainer.lightning_module.cpu().state_dict())


def test_exports_keep_the_new_layers_and_need_no_class_of_the_users(page, monkeypatch):
    trained = page.module.net.camera_embed.weight
    assert torch.equal(page.CameraDiT.from_pretrained("camera-merged").camera_embed.weight, trained)
    assert torch.equal(load_file("camera-lora.safetensors.extra.safetensors")["net.camera_embed.weight"], trained)
    monkeypatch.delitem(sys.modules, page.__name__)
    with pytest.raises(InputError, match="needs the class extending_page.CameraDiT"):
        load_module("runs/camera")
    assert "camera_embed.weight" in load_file(
        f"{export_run('runs/camera', 'again')}/diffusion_pytorch_model.safetensors"
    )


def commands(page):
    """The `cosmos` commands in shell blocks, and in code spans if they have options and are not a synopsis."""
    lines = [line for code in blocks(page, "bash") for line in code.replace("\\\n", " ").splitlines()]
    lines += [span for span in re.findall(r"`([^`]+)`", prose(page)) if re.match(r"cosmos \w+ (.* )?--config \w", span)]
    found = (re.search(r"(?:^|srun |-m lightning_)cosmos (.*)", line, re.DOTALL) for line in lines)
    return [shlex.join(shlex.split(match[1], comments=True)) for match in found if match]


class Parsed(BaseException):
    """Stops a command after its parser, and before it does anything."""


@pytest.fixture
def only_parse(tmp_path, monkeypatch):
    def stop(*args):
        raise Parsed

    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(*blocks(REPOSITORY / "docs/configuration.md", "yaml"))
    for run in ("RUN", "runs/quickstart"):
        (tmp_path / run).mkdir(parents=True)
        (tmp_path / run / "config.yaml").write_bytes((REPOSITORY / "configs/quickstart.yaml").read_bytes())
    parse = PlainParser.parse_args
    monkeypatch.setattr(PlainParser, "parse_args", lambda *args: stop(parse(*args)))
    monkeypatch.setattr(CosmosCLI, "before_instantiate_classes", stop)


@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in commands(page)}))
def test_a_command_has_real_flags_and_configs(command, only_parse, request):
    if "s3://my-bucket" in command:  # the parser looks for an earlier run there
        command = command.replace("s3://my-bucket", request.getfixturevalue("bucket"))
    with pytest.raises(Parsed):
        main([*shlex.split(command), "--traceback"])


@pytest.mark.parametrize("command", ["fit --config nope", "fit --config quickstart --data.nope 1", "sample RUN --nope"])
def test_that_check_catches_a_wrong_command(command, only_parse):
    assert main(command.split()) == 2


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("source", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(source):
    def leads(link):
        file, _, anchor = link.partition("#")
        target = source.parent / file if file else source
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r'(?:\]\(|src=")(?!https:)([^)"]+)', prose(source))
    assert [link for link in links if not leads(link)] == []


def test_the_api_reference_is_up_to_date():
    assert generate_api.PAGE.read_text("utf-8") == generate_api.render(), "Run `make docs`."
