import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos import build
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.cli.config_files import read_config
from lightning_cosmos.cli.main import COMMANDS, main
from lightning_cosmos.cli.shipped import shipped_configs
from lightning_cosmos.errors import InputError
from tests.runs import REPOSITORY, arguments

OVERLAYS = ("ddp", "fsdp", "wandb", "fp8")


def test_help_lists_everything_and_imports_nothing_heavy():
    code = "import sys; from lightning_cosmos.cli.main import main; main(['--help']); assert 'torch' not in sys.modules"
    text = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {name} " in text for name in [*COMMANDS, *(path.stem for path in REPOSITORY.glob("configs/*"))])


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0 and f"cosmos {command}" in capsys.readouterr().out


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_takes_the_common_options(name, tmp_path):
    common = {"trainer.default_root_dir": tmp_path, "trainer.max_steps": 7, "trainer.log_every_n_steps": 3}
    common |= {"trainer.devices": 2, "trainer.accumulate_grad_batches": 4, "data.root": "clips", "data.batch_size": 5}
    common |= {"checkpoint.every_n": 11, "checkpoint.keep": 13, "trainer.accelerator": "cpu"}
    if "pretrained" in yaml.safe_load(read_config(name)).get("model", {}):  # so that nothing is downloaded
        common |= {"model.net": "lightning_cosmos.networks.CosmosDiT", "model.net.meta_init": True}
    trainer, _, data = build(["quickstart", name] if name in OVERLAYS else name, common)
    (saver,) = [callback for callback in trainer.callbacks if isinstance(callback, Checkpointer)]
    assert (saver.every_n, saver.keep, data.root, data.batch_size, trainer.max_steps) == (11, 13, "clips", 5, 7)


@pytest.mark.parametrize(
    "extra, expected",
    [
        (["--trainer.mx_steps=3"], "Did you mean trainer.max_steps?"),
        (["--data.bach_size=3"], "batch_size?"),
        (["--model.net.num_layrs=3"], "num_layers?"),
        (["--checkpont.keep=3"], "Did you mean checkpoint.keep?"),
        (["--trainer.max_steps=many"], "trainer.max_steps: Expected a int"),
        (["--data.batch_size=big"], "data.batch_size: Expected a int"),
        (["--data.batch_size=0"], "data.batch_size is 0"),
        (["--data.height=10"], "height 10 (nearest: 8 or 12)"),
        (["--data.root=nowhere"], "nowhere"),
        (["--data.root=."], "no clips or images"),
        (["--config=quickstrat"], "Did you mean quickstart?"),
        (["--trainer.gradient_clip_val=1"], "GradClip and gradient_clip_val"),
        (["--trainer.accelerator=tpu"], "pip install"),
        (["--trainer.strategy=deepspeed"], "DeepSpeed"),
        (["--model.net=no.such.Net"], "no.such.Net"),
    ],
)
def test_a_mistake_gets_a_few_lines(extra, expected, tmp_path, capsys, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert main([*arguments(tmp_path / "run"), *extra]) != 0
    message = capsys.readouterr().err
    assert expected in message and len(message.splitlines()) <= 2 and len(message) < 500


def test_a_misspelt_key_in_a_file(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("data:\n  bach_size: 3\n")
    assert main(["fit", "--config", "quickstart", "--config", str(tmp_path / "mine.yaml")]) == 2
    assert "batch_size?" in capsys.readouterr().err


def test_the_traceback_is_behind_a_flag():
    with pytest.raises(InputError):
        main(["fit", "--config=nothing", "--traceback"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_configs_as_windows_saves_them(tmp_path, encoding):
    text = "# größe\r\ndata:\r\n  root: C:\\clips\\été\r\nmodel:\r\n  optimizer:\r\n    init_args: {lr: 1e-5}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    trainer, _, data = build(["quickstart", tmp_path / "mine.yaml"])
    assert data.root == "C:\\clips\\été"
    assert trainer.run_config["model"]["init_args"]["optimizer"]["init_args"]["lr"] == 1e-5


ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    "text, expected",
    [
        ("#" * (2 << 20), "1 MiB"),
        ("a: " + "[" * 5000, "32 levels"),
        (ALIAS_BOMB, "100,000 values"),
        ("a: &a [*a]", "contains itself"),
        ("data: {root: a}\ndata: {batch_size: 2}", "`data` is set twice \\(line 2\\)"),
        ("data:\n\troot: a", "line 2.*Indent with spaces"),
        ("- 1", "must be a mapping"),
    ],
    ids=range(7),
)
def test_configs_past_a_limit_are_refused(tmp_path, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        read_config(str(tmp_path / "bad.yaml"))


@given(st.binary(max_size=40) | st.text("ab:-[]{}&*!#'\"?|>\n\t ,", max_size=40).map(str.encode))
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("config") / "any.yaml").write_bytes(data)
    try:
        text = read_config(str(path))
    except InputError as error:
        assert "any.yaml" in str(error)
    else:
        assert list(yaml.parse(text))
