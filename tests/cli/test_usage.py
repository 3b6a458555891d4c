import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos import build
from lightning_cosmos.callbacks import Checkpointer
from lightning_cosmos.cli.main import COMMANDS, main
from lightning_cosmos.errors import InputError
from lightning_cosmos.runs.configs import read_config, shipped_configs
from lightning_cosmos.runs.parse_errors import COMMON_OPTIONS
from tests.commands import REPOSITORY, arguments

OVERLAYS = ("ddp", "fsdp", "wandb", "fp8", "buckets", "context_parallel")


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
    model = read_config(name)[1].get("model", {})
    if "pretrained" in model.get("init_args", model):  # so that nothing is downloaded
        net = "Cosmos3DiT" if "cosmos3" in name else "CosmosDiT"
        common |= {"model.net": f"lightning_cosmos.networks.{net}", "model.net.meta_init": True}
        common |= {"model.net.action_gen": True} if name == "action_cosmos3_edge" else {}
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
        (["--trainer.max_steps=many"], "trainer.max_steps: expected a whole number (got many)"),
        (["--model.optimizer.lr=x"], "model.optimizer.lr: expected a number (got x)"),
        (["--data.batch_size=big"], "data.batch_size: expected a whole number"),
        (["--data.batch_size=0"], "data.batch_size is 0"),
        (["--data.height=10"], "height 10 (nearest: 8 or 12)"),
        (["--data.root=nowhere"], "nowhere"),
        (["--data.root=."], "no clips or images"),
        (["--config=quickstrat"], "Did you mean quickstart?"),
        (["--trainer.gradient_clip_val=1"], "GradClip and gradient_clip_val"),
        (["--trainer.accelerator=tpu"], "pip install"),
        (["--trainer.strategy=deepspeed"], "DeepSpeed"),
        (["--model.net=no.such.Net"], "no class no.such.Net"),
        (["--model.net=needs_more.Net"], "No module named 'not_installed'"),
        (["--model.objective=diffusion.EDM"], "Did you mean EDM?"),
        (["--trainer.callbacks+=TorchProfilr"], "Did you mean TorchProfiler?"),
        (["--model.objective.solver=rk4"], "choose from euler, ab2, unipc (got rk4)"),
        (["--trainer.max_step=3"], "Did you mean trainer.max_steps?"),
        (["--learning_rate=1"], "Did you mean model.optimizer.lr?"),
        (["--batch_size=1"], "Did you mean data.batch_size?"),
        (["--data=clips"], "A folder goes in --data.root"),
        (["--ema=false"], "Turn it off with null"),
        (["shapes"], "Did you mean --config shapes?"),
        (["--config=../no_space.yaml"], "a space after each colon"),
        (["--trainer.default_root_dir=../no_space.yaml"], "it is a file"),
    ],
)
def test_a_mistake_gets_a_few_lines(extra, expected, tmp_path, capsys, monkeypatch):
    (tmp_path / "empty").mkdir()
    (tmp_path / "no_space.yaml").write_text("trainer:\n  max_steps:2\n")
    (tmp_path / "needs_more.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path / "empty")
    assert main([*arguments(tmp_path / "run"), *extra]) == 2
    message = capsys.readouterr().err
    assert expected in message and len(message.splitlines()) <= 2 and len(message) < 500


@pytest.mark.parametrize(
    "words, expected",
    [
        ("train", "Try `cosmos fit`"),
        ("--config quickstart fit", "The command goes before --config"),
        ("sample run --promt x", "Did you mean --prompt?"),
        ("sample run disc", "A caption goes in --prompt"),
        ("sample run --steps x", "--steps: invalid int value"),
        ("plot run --ou a.png", "Did you mean --out?"),
        ("export run a.ckpt", "Give a folder, a .pt or a .safetensors"),
        *((command, "required") for command in ("sample", "check", "export", "plot", "upload")),
    ],
)
def test_a_mistake_in_another_command_gets_one_line(words, expected, capsys):
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def printed_help(capsys, *words):
    with pytest.raises(SystemExit):
        main(["fit", *words])
    return capsys.readouterr().out


def test_the_short_help_names_real_options_and_leads_to_the_rest(capsys):
    short = printed_help(capsys, "--help")
    assert len(short.splitlines()) < 40 and all(f"--{name} " in short for name in COMMON_OPTIONS)
    pages = ["--help-all", "--data.help", "--model.help", "--checkpoint.help", "--validation.help"]
    pages += ["--model.optimizer.help=AdamW", "--model.text_encoder.help=T5TextEncoder"]
    everything = "".join(printed_help(capsys, page) for page in pages).replace("--optimizer.", "--model.optimizer.")
    assert [name for name in COMMON_OPTIONS if f"--{name}" not in everything] == ["model.lora.rank"]
    assert "rank: " in printed_help(capsys, "--model.lora.help")


def test_an_option_that_a_later_config_overrides_is_reported(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--data.root=a", "--trainer.max_steps", "2", "--config=quickstart", "--print_config"])
    assert "--config quickstart overrides --trainer.max_steps. Put" in capsys.readouterr().err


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
        ("a: *b", "line 1: found undefined alias"),
        ("a: 1\n---\nb: 2", "line 2.*another document"),
    ],
    ids=range(9),
)
def test_configs_past_a_limit_are_refused(tmp_path, text, expected):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=expected):
        read_config(str(tmp_path / "bad.yaml"))


@given(st.binary(max_size=40) | st.text("ab:-[]{}&*!#'\"?|>\n\t ,", max_size=40).map(str.encode))
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("config") / "any.yaml").write_bytes(data)
    try:
        _, values = read_config(str(path))
    except InputError as error:
        assert "any.yaml" in str(error)
    else:
        assert isinstance(values, dict | None)


def test_help_does_not_print_a_configs_text(tmp_path, capsys):
    (config := tmp_path / "a.yaml").write_text("data: {root: 'https://me:open-sesame@127.0.0.1/clips'}")
    with pytest.raises(SystemExit):
        main(["fit", "--model.help", "DiffusionModule", "--config", str(config)])
    printed = "".join(capsys.readouterr())
    assert "cuda_graphs" in printed and "open-sesame" not in printed


def test_a_config_may_be_one_empty_section(tmp_path):
    (config := tmp_path / "a.yaml").write_text("ema:")
    assert not [c for c in build(["quickstart", str(config)]).trainer.callbacks if type(c).__name__ == "PowerEMA"]
    config.write_text("trainer:\n#  max_steps: 3\n")
    with pytest.raises(InputError, match="`trainer:` is empty in .*a.yaml"):
        build(["quickstart", str(config)])


def test_a_wrong_choice_lists_the_right_ones():
    with pytest.raises(InputError, match=r"choose from .*bf16-mixed.*\(got bf17\)"):
        build("quickstart", {"trainer.precision": "bf17"})
