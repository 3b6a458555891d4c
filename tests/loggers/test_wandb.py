"""Real offline W&B runs, read back from their files."""

import json
import struct
import time
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_cosmos import storage
from lightning_cosmos.callbacks import LossRecord
from lightning_cosmos.cli.main import main
from lightning_cosmos.loggers import JSONLLogger, WandbRunLogger
from tests.commands import column, fit, run_python
from tests.toy import FailAt, Toy, make_trainer, toy_loader


def records(file):
    """The file is a LevelDB log: blocks of 32 KiB, holding fragments that have 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(pending)
            pending = b""


def runs_in(folder):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for file in sorted(Path(folder).glob("wandb/offline-run-*/run-*.wandb")):
        run = SimpleNamespace(config={}, history={}, exit_code=None, folder=file.parent)
        for record in records(file):
            if record.HasField("run"):
                run.info = record.run
            elif record.HasField("config"):
                run.config |= values(record.config.update)
            elif record.HasField("history"):
                row = values(record.history.item)
                run.history.setdefault(row["trainer/global_step"], {}).update(row)
            elif record.HasField("exit"):
                run.exit_code = record.exit.exit_code
        runs.append(run)
    return runs


def losses(*runs):
    return {step: row["train/loss"] for run in runs for step, row in run.history.items() if "train/loss" in row}


def test_one_run_across_restarts_with_its_config_and_videos(tmp_path):
    labels = {"wandb.name": "größe", "wandb.group": "g", "wandb.job_type": "j", "wandb.tags": ["a"], "wandb.notes": "n"}
    for steps in (4, 6):
        fit(tmp_path, {"trainer.max_steps": steps, "wandb.entity": "team", **labels}, configs=["wandb"])
    first, second = runs_in(tmp_path)
    assert first.info.run_id == second.info.run_id == (tmp_path / "wandb_id.txt").read_text().strip()
    assert second.info.resume  # or syncing it would not continue the first
    assert losses(first, second) == column(tmp_path, "train/loss") and list(losses(second)) == [6]
    info = first.info
    assert (info.project, info.entity, info.display_name) == ("lightning_cosmos", "team", "größe")
    assert (info.run_group, info.job_type, list(info.tags), info.notes) == ("g", "j", ["a"], "n")
    assert first.config["JOB_INFO/world_size"] == 1 and second.config["trainer"]["max_steps"] == 6
    (video,) = first.folder.glob("files/media/videos/*.gif")
    assert video.read_bytes() == (tmp_path / "samples/iter_000000004.gif").read_bytes()
    assert (first.exit_code, second.exit_code) == (0, 0)


def test_without_a_key_it_goes_offline_and_a_crash_finishes_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    flags = {"allow_val_change": True, "force": True, "save_code": False, "monitor_gym": False, "tensorboard": False}
    logger = WandbRunLogger(str(tmp_path), mode="online", config_exclude_keys=["b"], id="mine", resume="must", **flags)
    logger.log_hyperparams({"a": 1, "b": 2})
    with pytest.raises(ZeroDivisionError):
        make_trainer(LossRecord(), FailAt(3), logger=logger).fit(Toy(), toy_loader())
    assert capsys.readouterr().out.count("No W&B API key") == 1
    (run,) = runs_in(tmp_path)
    assert (run.info.run_id, run.exit_code, list(losses(run))) == ("mine", 1, [2])
    assert "a" in run.config and "b" not in run.config


@pytest.mark.parametrize("option", ["fork_from", "resume_from"])
def test_a_fork_or_rewind_happens_once(tmp_path, option):
    for _ in range(2):
        logger = WandbRunLogger(str(tmp_path), config_include_keys=["a"], **{option: "parent?_step=5"})
        logger.log_hyperparams({"a": 1, "b": 2})
        logger.finalize("success")
        time.sleep(1.1)  # W&B names its folders by the second
    first, second = runs_in(tmp_path)
    assert first.info.run_id == second.info.run_id and (first.info.run_id == "parent") == (option == "resume_from")
    assert (first.info.branch_point.run, second.info.branch_point.run) == ("parent", "")
    assert "a" in first.config and "b" not in first.config


def test_no_credential_is_stored_anywhere(bucket, monkeypatch, tmp_path):
    secret = "s3cr3t" * 7
    monkeypatch.chdir(tmp_path)
    for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.setenv(name, secret)
    login = f"sftp://me:{secret}@127.0.0.1/x?token={secret}"
    monkeypatch.setattr("sys.argv", ["cosmos", f"--iter_speed.save_dir={login}"])
    fit(f"{bucket}/run", {"iter_speed.save_dir": login, "wandb.notes": "n"}, configs=["wandb"])
    fs, path = storage.filesystem(bucket)
    local = storage.cache_dir("wandb", f"{bucket}/run")
    stored = {name: fs.cat_file(name) for name in fs.find(path)}
    stored |= {str(file): file.read_bytes() for file in local.rglob("*") if file.is_file()}
    assert all(any(name.endswith(end) for name in stored) for end in ("config.yaml", "job_env.yaml", ".ckpt", ".wandb"))
    assert [name for name, data in stored.items() if secret.encode() in data] == []
    assert not list(tmp_path.iterdir())


SECRET = "hunter2hunter2"


def files_with_the_secret(folder):
    return [file for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize("text", [f"see https://me:{SECRET}@host/a", f"me:a/{SECRET}@host", f"password={SECRET} lr=1"])
def test_no_text_takes_a_password_to_wandb(tmp_path, text):
    logger = WandbRunLogger(str(tmp_path), name=text, group=text, job_type=text, tags=[text], notes=text)
    logger.log_hyperparams({"a": [{"b": text}], "path": Path(text), "object": Namespace(url=text), text: 1})
    logger.log_metrics({"text": text, "loss": 0.5}, 1)
    logger.log_text("table", columns=["a"], data=[[text]], step=1)
    logger.log_image("image", [np.zeros((4, 4, 3), np.uint8)], 1, caption=[text])
    logger.finalize("success")
    (run,) = runs_in(tmp_path)
    assert not files_with_the_secret(tmp_path)
    assert "REDACTED" in run.info.notes and run.history[1]["text"] == run.info.notes and run.history[1]["loss"] == 0.5


@pytest.mark.slow
def test_nor_does_the_environment(tmp_path):
    labels = {f"WANDB_{name}": f"ftp://me:{SECRET}@host" for name in ("NAME", "NOTES", "TAGS", "RUN_GROUP", "JOB_TYPE")}
    program = f"from {WandbRunLogger.__module__} import *; it = WandbRunLogger({str(tmp_path)!r})"
    run_python("-c", f"{program}; it.log_metrics({{'a': 1}}, 1); it.finalize('success')", env=labels)
    assert runs_in(tmp_path)[0].info.notes == "ftp://REDACTED@host" and not files_with_the_secret(tmp_path)


def test_upload_replays_a_run_from_s3(bucket):
    run = f"{bucket}/run"
    with JSONLLogger(run) as logger:
        for step in (2, 4):
            logger.log_metrics({"train/loss": step / 10, "nan": float("nan")}, step)
    storage.write_bytes(f"{run}/metrics.eval.jsonl", b'{"global_step": 4, "val/loss": 7, "plain": 1}\n{"global_st')
    storage.write_bytes(f"{run}/config.yaml", b"trainer: {max_steps: 4}")
    assert main(["upload", run, "--project", "p"]) == 0
    (sent,) = runs_in(storage.cache_dir("wandb", run))
    assert (
        losses(sent) == {2: 0.2, 4: 0.4} and sent.history[4]["evals/val.loss"] == 7 and "plain" not in sent.history[4]
    )
    assert (sent.info.project, sent.info.entity, sent.config["trainer"]) == ("p", "", {"max_steps": 4})
