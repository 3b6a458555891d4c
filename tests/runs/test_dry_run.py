"""`cosmos fit --dry-run`."""

import re

import pytest
import torch

from lightning_cosmos.cli.main import main
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.outlines import outline_of
from lightning_cosmos.networks.recognition import by_shapes, network_of
from lightning_cosmos.runs.dry_run.cards import GIB, chosen_card
from lightning_cosmos.runs.dry_run.estimates import memory, seconds, traffic
from lightning_cosmos.runs.dry_run.job import read_job
from tests.commands import arguments, fit
from tests.memory import Allocations

H100 = chosen_card("H100")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "_from_hub", lambda source, parts: pytest.fail(f"{source} was fetched"))
    monkeypatch.chdir(tmp_path)


def report(capsys, line):
    assert main(["fit", "--dry-run", "--traceback", "--config", *line.split()]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "gib", "step"),
    [
        ("predict2_2b", 70.9, 30 / 24.0),
        ("predict2_2b --config fp8", 66.0, 30 / 29.8),
        ("predict2_2b_lora --model.activation_checkpointing selective", 15.7, 2.14),
        ("predict2_2b_full --model.activation_checkpointing selective", 46.6, 2.20),
        ("predict2_2b_lora --model.activation_checkpointing true", 12.1, 2.62),
        ("predict2_2b_lora", 68.7, 1.94),
        ("predict2_2b_full", 67.8, 2.14),
        ("predict2_5_2b_lora --model.activation_checkpointing true", 13.2, None),
    ],
)
def test_it_stays_near_the_figures_of_the_performance_page(line, gib, step):
    job = read_job(["--config", *line.split(), "--data.cache=cache"], None)
    assert (needed := memory(job, H100)).total / GIB == pytest.approx(gib, rel=0.1)
    assert step is None or seconds(job, H100, needed.modes).total == pytest.approx(step, rel=0.1)


@pytest.mark.parametrize("changes", [{}, {"model.activation_checkpointing": True}])
def test_it_is_near_the_memory_that_a_run_allocates(tmp_path, changes):
    changes = changes | {"model.net.num_layers": 6, "model.net.attention_head_dim": 64, "model.net.meta_init": True}
    changes |= {"data.height": 32, "data.width": 32, "data.image_fraction": 0, "trainer.max_steps": 2}
    changes |= {"preview": None, "validation": None, "checkpoint": None, "trainer.limit_val_batches": 0}
    expected = memory(read_job(arguments(tmp_path, changes)[1:], None), H100).total
    with Allocations() as allocated:
        fit(tmp_path, changes)
    assert expected == pytest.approx(allocated.peak, rel=0.15)


@pytest.mark.parametrize(
    ("line", "remedies"),
    [
        ("predict2_2b_lora --gpu 4090", ["with --data.cache DIR"]),
        ("predict2_2b_720p --gpu 48GB --data.cache c --gpus 8 --context_parallel 1 --trainer.strategy ddp", None),
        (
            "predict2_2b_full --data.cache c --gpus 2 --gpu 50GB --model.activation_checkpointing true",
            ["with --config ddp"],
        ),
        ("predict2_14b_fsdp --data.cache c --config context_parallel --gpus 2", None),
        ("cosmos3_nano_lora --gpu 4090", None),
        (
            "cosmos3_nano_lora --gpu 4090 --data.cache c --data.live_text true",
            ["with --model.activation_checkpointing true --data.live_text false"],
        ),
        ("predict2_14b_fsdp --data.cache c", ["on 8 GPUs", "with --trainer.strategy auto --model.lora.rank 32"]),
    ],
)
def test_what_it_suggests_does_fit(capsys, tmp_path, line, remedies):
    output = report(capsys, line)
    found = re.findall(r"It would fit (.*)\n  \((\S+) GiB", output)
    assert "It does not fit." in output and found and remedies in (None, [each for each, _ in found])
    for remedy, gib in found:
        again = report(capsys, f"{line} " + re.sub(r"on (\d+) GPUs", r"--gpus \1", remedy).replace("with ", ""))
        assert again.endswith("It fits.\n") and f"Memory: {gib} GiB" in again
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "billions", "tower"), [("cosmos3_edge", 1.4, 1.68), ("cosmos3_nano_lora", 7.0, 7.57)]
)
def test_cosmos_3_is_sized_by_its_name(config, billions, tower):
    job = read_job(["--config", config], None)
    assert round(job.weights.whole.all / 1e9, 1) == billions and job.encoder_bytes > 2e9 * tower + 1e9


@pytest.mark.parametrize("gib, held", [(80, True), (40, False)])
def test_graphs_cost_memory_only_where_auto_has_room_for_them(gib, held):
    jobs = (read_job(["--config=cosmos3_nano_lora", f"--model.cuda_graphs={on}"], None) for on in ("true", "false"))
    with_graphs, without = (memory(job, H100._replace(gib=gib)).total for job in jobs)
    assert (with_graphs > without + GIB) == held and with_graphs >= without


def test_an_outline_keeps_the_stage_of_its_model(tmp_path):
    folder = outline_of("nvidia/Cosmos-Predict2.5-2B@diffusers/base/pre-trained", str(tmp_path))
    assert by_shapes(network_of(folder), folder).name == "Predict2.5-2B/pre-trained"


def test_a_machine_with_too_few_gpus_is_taken_as_one_whole_group(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    assert read_job(["--config=predict2_14b_720p"], None).gpus == 8


def test_the_14b_model_at_720p_has_its_sizes_and_its_traffic():
    job = read_job(["--config=predict2_14b_720p"], 64)
    assert (job.tokens, job.context, job.samples, job.weights.whole.frozen // 10**8) == (84_480, 8, 8, 142)
    one_rank = 84_480 // 8 * 5120 * torch.bfloat16.itemsize  # of queries, keys, values or outputs; it keeps an eighth
    assert traffic(job, [False] * 36).tokens == 36 * 2 * 4 * one_rank * 7 / 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dry-run --config predict2_14b_720p --gpus 3 --context_parallel all", "1, 2, 4, 5, 8, 10, 20, 40."),
        ("--dry-run --config predict2_14b_720p --gpus 4", "does not divide the 4 GPUs"),
        ("--dry-run --config quickstart --gpus 0", "--gpus is 0"),
        ("--dry-run --config quickstart --gpu abacus", "48GB, or one of H100"),
        ("--dry-run --config predict2_2b_lora --data.height 100", "nearest: 96 or 112"),
        ("--config quickstart --gpus 2", "--trainer.devices"),
    ],
)
def test_mistakes_are_named(capsys, line, message):
    assert main(["fit", *line.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(("changes", "gib", "computing"), [([], 69.6, 5.53), (["--model.lora=null"], 72.1, 6.58)])
def test_it_stays_near_one_measured_rank_of_eight(changes, gib, computing):
    job = read_job(["--config=predict2_14b_720p", "--data.cache=cache", *changes], 8)
    assert (needed := memory(job, H100)).total / GIB == pytest.approx(gib, rel=0.1)
    assert seconds(job, H100, needed.modes).computing == pytest.approx(computing, rel=0.1)
