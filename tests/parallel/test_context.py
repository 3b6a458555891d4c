"""Ranks that split each sample's tokens train and sample as one process does."""

import functools
import os
import random
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_cosmos import build, contracts, runs
from lightning_cosmos.checkpoints import find, load_checkpoint
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.networks.fast import memory_plan
from lightning_cosmos.parallel import ContextParallelStrategy, FSDP2Strategy
from lightning_cosmos.parallel.context import ContextGroup, Split
from lightning_cosmos.runs import launchers, sample_ranks
from tests.commands import arguments, assert_same_run, column, finish, fit, free_port, on_ranks, options, started
from tests.tiny_models import randomise
from tests.toy import flat_weights, make_trainer

# Neither 2 nor 4 divides the 5 frames, or the 9 patches of each.
COMMON = {"data.num_frames": 5, "data.height": 12, "data.width": 12, "model.net.num_attention_heads": 4}
COMMON |= {"model.net.meta_init": True, "model.optimizer.eps": 1e-4, "checkpoint.keep": 9, "data.val_fraction": 0.2}
COMMON |= {"evaluation.samples": 3, "evaluation.steps": 2, "evaluation.features": None, "evaluation.every_n": 6}
COMMON |= {"iter_speed.peak_flops": 1e9, "iter_speed.hit_thres": 0, "model.val_noise_levels": 2}
ADAPTED = {"model.lora.rank": 2, "model.lora.also_train": ["linear_2"], "data.buckets": ["8x16", "12x12"]}
FSDP = {"trainer.precision": "32-true", "trainer.strategy.shard_size": 2}
IN_TWO = {"data.batch_size": 2, "trainer.accumulate_grad_batches": 2}
CASES = {  # on four ranks: the overlays, and the options
    "split 2": (["context_parallel"], {"context_parallel": 2, "data.batch_size": 2}),
    "split 4": (["context_parallel", "ddp"], IN_TWO | {"model.activation_checkpointing": True}),
    "split 2, sharded 2": (["fsdp"], FSDP | {"context_parallel": 2, "data.batch_size": 2}),
    "adapted": (["fsdp", "context_parallel"], FSDP | IN_TWO | ADAPTED | {"model.activation_checkpointing": "auto"}),
}
PAIR = COMMON | {"context_parallel": 2, "preview": None, "evaluation.every_n": 0}
SAMPLING = {"prompt": ["a red square", "a blue one"], "seed": [0], "steps": 3, "frames": 9, "guidance": 2.0}


def train(run, overlays, changes):
    trainer, model, data = build(["quickstart", *overlays], options(run, changes))
    trainer.fit(model, datamodule=data)


def sample(run, out, **how):
    """The last prediction of each chunk, before it is rounded to pixels."""
    latents, generate = [], DiffusionModule.generate_latents

    def noting(*args, **kwargs):
        latents.append(generate(*args, **kwargs))
        return latents[-1]

    with patch.object(DiffusionModule, "generate_latents", noting):
        runs.sample_run(run, f"{out}/", **SAMPLING, **how)
    return torch.cat(latents)


def check_attention():
    """With fewer heads for keys than for queries, keys that all ranks hold, and a rank that gets only padding."""
    group = ContextGroup.of_neighbours(4, torch.device("cpu"))
    assert group.first(torch.full((1, 2), group.rank + 7)[:, 0], torch.device("cpu")).tolist() == [7]
    split, draw = Split(2, 5, group.rank, 4, group.number), torch.Generator().manual_seed(0)
    shapes = [(3, 2, 5, 8, 6), (3, 2, 5, 4, 6), (3, 2, 5, 4, 6), (3, 7, 4, 6), (3, 2, 5, 8, 6)]
    *leaves, weights = (torch.randn(each, generator=draw, dtype=torch.float64, requires_grad=True) for each in shapes)

    def attention(text, q, k, v):
        q, k, v = (each.transpose(1, 2) for each in (q, torch.cat([text, k], 1), torch.cat([text, v], 1)))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

    expected = attention(leaves[3], *(each.flatten(1, 2) for each in leaves[:3])).unflatten(1, (2, 5))
    shares = [split.share(each, 2).flatten(1, 2) for each in leaves[:3]]
    own = split.attend(functools.partial(attention, split.own_heads(leaves[3])), *shares)
    actual = split.whole(own.unflatten(1, (2, -1)), 2)
    torch.testing.assert_close(actual, expected)
    for ours, theirs in zip(*(torch.autograd.grad(each, leaves, weights) for each in (actual, expected)), strict=True):
        dist.all_reduce(ours := ours.contiguous())
        torch.testing.assert_close(ours / 4, theirs)


def four_ranks(folder):
    roomy = int(os.environ["RANK"]) % 2  # left to itself, it would recompute nothing, and its neighbour everything
    with patch.object(memory_plan, "room", lambda device: 1e12 * roomy):
        for name, (overlays, changes) in CASES.items():
            train(f"{folder}/{name}", overlays, COMMON | changes | {"trainer.devices": 4})
    check_attention()
    rank, run = dist.get_rank(), f"{folder}/one"
    torch.save(sample(run, f"{folder}/pairs", context_parallel=2), f"{folder}/pairs{rank}.pt")
    with patch.object(sample_ranks, "_host_bytes", lambda: 1):  # the ranks then load one by one
        torch.save(sample(run, f"{folder}/all", context_parallel="all", shard_weights=True), f"{folder}/all{rank}.pt")
    module, team = runs.load_module(run), sample_ranks.join(4, "cpu")
    team._replace(smallest_card=1000).place(module, team.device, "bfloat16", None)
    weight = module.net.transformer_blocks[0].attn1.to_q.weight
    assert weight.dtype == torch.bfloat16 and 4 * weight.to_local().numel() == weight.numel()
    with module.inference("bfloat16"), team.context.splitting():
        torch.save(module.generate("a red square", steps=2), f"{folder}/bf16{rank}.pt")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    fit(folder / "one", COMMON)
    fit(folder / "one adapted", COMMON | ADAPTED)
    on_ranks(4, four_ranks, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_split_run_is_the_run_of_one_process(folder, name):
    run, reference = folder / name, folder / ("one adapted" if name == "adapted" else "one")
    assert_same_run(run, reference, 1e-5)
    for key in ("val/loss_stderr", "eval/val_loss", "eval/psnr"):
        assert column(reference, key) and column(run, key) == pytest.approx(column(reference, key), rel=1e-3)

    def work(run, key, ranks=1):
        rates, times = column(run, f"throughput/{key}"), column(run, "timer/iter_speed")
        return [rates[step] * times[step] * ranks for step in (2, 4, 6)]

    for key, ranks in {"samples_per_sec": 1, "tokens_per_sec": 1, "mfu": 4}.items():
        assert work(run, key, ranks) == pytest.approx(work(reference, key))
    assert (run / "samples/iter_000000006.gif").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["split 2", "split 2, sharded 2"])
def test_a_split_run_goes_on_in_one_process(folder, name, tmp_path):
    shutil.copytree(folder / name, run := tmp_path / "run")
    for newer in find.list_checkpoints(run / "checkpoints")[:2]:
        (shutil.rmtree if os.path.isdir(newer.path) else os.remove)(newer.path)
    assert load_checkpoint(run)["global_step"] == 2
    fit(run, COMMON)
    assert_same_run(run, folder / "one", 1e-5)


@pytest.mark.slow
def test_ranks_sample_what_one_process_does(folder, tmp_path):
    expected = sample(folder / "one", tmp_path)
    for rank in range(4):
        torch.testing.assert_close(torch.load(folder / f"all{rank}.pt"), expected, rtol=1e-4, atol=1e-4)
        own = expected.chunk(2)[rank // 2]
        torch.testing.assert_close(torch.load(folder / f"pairs{rank}.pt"), own, rtol=1e-4, atol=1e-4)
    for out in ("all", "pairs"):
        assert sorted(os.listdir(folder / out)) == sorted(os.listdir(tmp_path)) == ["000-seed0.mp4", "001-seed0.mp4"]
    alone = runs.load_module(folder / "one").generate("a red square", steps=2, dtype="bfloat16")
    assert (torch.load(folder / "bf163.pt").int() - alone).abs().max() <= 4


class RandomlyWeighted(DiffusionModule):
    def on_train_batch_start(self, batch, index):
        torch.manual_seed(seed := 10 * index + self.global_rank)
        random.seed(seed)
        return super().on_train_batch_start(batch, index)

    def training_step(self, batch, *args):
        outputs = super().training_step(batch, *args)
        return {**outputs, "loss": outputs["loss"] * (torch.rand(()) + random.random())}


def train_on_a_loader(rank, lora, precision, compile=False, recompute=False, **options):
    """The change in the weights. The data and the global seed depend on `rank`, as with random augmentation."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 4}
    net = randomise(CosmosDiT(in_channels=4, out_channels=3, num_layers=2, **sizes), 0).train()
    torch.manual_seed(0)
    sgd = functools.partial(torch.optim.SGD, lr=0.1)
    model = RandomlyWeighted(net=net, optimizer=sgd, lora=lora, compile=compile, activation_checkpointing=recompute)
    torch.manual_seed(rank)
    samples = [{"video": torch.randn(3, 3, 6, 6), contracts.TEXT_EMBEDDINGS: torch.randn(5, 16)} for _ in range(4)]
    before, settings = flat_weights(model), {"max_steps": 2, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    loader = DataLoader(samples, sampler=torch.utils.data.DistributedSampler(samples, 1, 0, shuffle=False))
    make_trainer(precision=precision, **settings, **options).fit(model, loader)
    return flat_weights(model) - before


def two_ranks(run):
    train(run, [], PAIR | {"trainer.devices": 2})
    whole = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    with patch.object(torch, "compile", whole):
        for precision, recompute, lora, tolerance in (
            ("32-true", "selective", None, 1e-5),
            ("bf16-mixed", False, LoRA(rank=2), 0.05),
        ):
            split = {"devices": 2, "strategy": ContextParallelStrategy(), "compile": True, "recompute": recompute}
            actual = train_on_a_loader(dist.get_rank(), lora, precision, **split)
            expected = train_on_a_loader(0, lora, precision)
            assert (actual - expected).norm() < tolerance * expected.norm()


class KillSecondRank(Callback):
    def on_before_backward(self, trainer, *_):
        if os.environ["KILLS"] and (trainer.global_rank, trainer.global_step) == (1, 5):
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_two_nodes_end_when_a_rank_is_killed_and_resume_exactly_on_s3(bucket, tmp_path):
    on_ranks(2, two_ranks, tmp_path / "unbroken")
    changes = PAIR | {"trainer.num_nodes": 2, "trainer.callbacks": [f"{__name__}.KillSecondRank"]}
    command = ["-m", "lightning_cosmos", *arguments(f"{bucket}/run", changes)]
    for kills, code in (("1", None), ("", 0)):
        launch = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        launch.append(f"--master-port={free_port()}")
        with ExitStack() as stack:
            nodes = []
            for number in (0, 1):
                (home := tmp_path / f"node{number}").mkdir(exist_ok=True)
                own = {"env": {"KILLS": kills, "XDG_CACHE_HOME": str(tmp_path / f"cache{number}")}, "cwd": home}
                nodes.append(stack.enter_context(started(*launch, f"--node-rank={number}", *command, **own)))
            outputs = [finish(node, code) for node in nodes]
    assert "Resuming from iteration" in outputs[0] and "2 share each sample" in outputs[0]
    assert_same_run(f"{bucket}/run", tmp_path / "unbroken")
    assert not [*Path(tmp_path, "node0").iterdir(), *Path(tmp_path, "node1").iterdir()]


@pytest.mark.parametrize(
    ("overlays", "kind"),
    [
        (["context_parallel"], ContextParallelStrategy),
        (["ddp", "context_parallel"], ContextParallelStrategy),
        (["context_parallel", "fsdp"], FSDP2Strategy),
        (["fsdp", "context_parallel"], FSDP2Strategy),
    ],
)
def test_the_overlay_combines_with_the_others_in_any_order(tmp_path, overlays, kind):
    strategy = build(["quickstart", *overlays], options(tmp_path, {"trainer.devices": 2})).trainer.strategy
    assert type(strategy) is kind and strategy.context_size == "all"


def test_sizes_that_cannot_work_are_refused_with_those_that_can(tmp_path):
    net = CosmosDiT(num_attention_heads=6, attention_head_dim=12, num_layers=1, meta_init=True)
    with pytest.raises(InputError, match=r"over 4 ranks does not divide the 6 attention heads.*: 1, 2, 3, 6\."):
        DiffusionModule(net=net).check_split(4)
    with pytest.raises(InputError, match=r"over 2 ranks does not divide the 1 ranks"):
        ContextGroup.of_neighbours(2, torch.device("cpu"))
    with pytest.raises(InputError, match="no Network"):
        DiffusionModule(net=torch.nn.Linear(1, 1)).check_split(2)
    net.transformer_blocks.append(torch.nn.Identity())
    with pytest.raises(InputError, match="blocks of another class"):
        DiffusionModule(net=net).check_split(2)
    with pytest.raises(InputError, match="does not work with single_device"):
        build("quickstart", options(tmp_path, {"context_parallel": 2, "trainer.strategy": "single_device"}))


@pytest.mark.parametrize(
    ("variables", "kind"),
    [
        ({"SLURM_NTASKS": 1, "SLURM_JOB_NAME": "sample"}, "LightningEnvironment"),
        ({"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_NTASKS_PER_NODE": 2}, "SLURMEnvironment"),
        ({"SLURM_NTASKS": 1, "LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2}, "TorchElasticEnvironment"),
    ],
)
def test_sampling_in_a_slurm_job_joins_the_launcher_that_started_it(monkeypatch, variables, kind):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert type(launchers.cluster()).__name__ == kind
