"""A network, a sample source and a condition of one's own get all that the package's own get."""

import inspect
import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from PIL import Image
from safetensors.torch import save_file

from lightning_cosmos import InputError, build
from lightning_cosmos.checkpoints import load_checkpoint
from lightning_cosmos.cli.main import main
from lightning_cosmos.data import StreamDataModule
from lightning_cosmos.modules import DiffusionModule, load_module
from lightning_cosmos.networks import LoRA
from tests.commands import arguments, column, cosmos_on_ranks, on_ranks, options
from tests.seams import own_condition, own_network, own_source

SOURCE = {"data": "StreamDataModule", "data.source": f"{own_source.__name__}.Fades", "data.source.count": 31}
PARTS = {
    "network": {"model.net": f"{own_network.__name__}.ConvNet", "model.net.width": 6},
    "source": SOURCE,
    "condition": SOURCE | {"model.net": f"{own_condition.__name__}.PoseDiT", "model.extra_inputs": ["pose"]},
}


def command(run, part, steps, layout="single"):
    return arguments(run, PARTS[part] | {"trainer.max_steps": steps, "model.optimizer.eps": 1e-4}, layout)


def assert_same(actual, expected, tolerance):
    ours, theirs, close = load_checkpoint(actual), load_checkpoint(expected), {"rtol": tolerance, "atol": tolerance}
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(dict(ours[key]), dict(theirs[key]), **close)
    assert list(column(expected, "train/loss")) == [2, 4, 6, 8]
    torch.testing.assert_close(column(actual, "train/loss"), column(expected, "train/loss"), **close)
    assert column(actual, "val/loss")[8] == pytest.approx(column(expected, "val/loss")[8], rel=tolerance, abs=0)


@pytest.mark.parametrize("module", [own_network, own_source, own_condition])
def test_each_takes_under_40_lines(module):
    assert len(inspect.getsource(module).splitlines()) < 40


@pytest.mark.parametrize("part", PARTS)
def test_it_resumes_exactly_and_reopens(tmp_path, part):
    for run, steps in (("unbroken", 8), ("resumed", 3), ("resumed", 8)):
        assert main([*command(tmp_path / run, part, steps), "--traceback"]) == 0
    assert_same(tmp_path / "resumed", tmp_path / "unbroken", 0)
    extra = {"pose": [[0.5]]} if part == "condition" else None
    clips = load_module(tmp_path / "resumed").generate("a", steps=2, extra_inputs=extra)
    assert clips.shape == (1, 3, 3 if part == "network" else 4, 8, 8)
    assert (tmp_path / "resumed/samples/iter_000000008.gif").exists()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for runs in ({"unbroken": 8, "resumed": 3}, {"resumed": 8}):
        cosmos_on_ranks(2, *(command(folder / part / run, part, runs[run], "fsdp") for part in PARTS for run in runs))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_it_trains_and_resumes_under_fsdp(sharded, tmp_path, part):
    assert main([*command(tmp_path, part, 8), "--traceback"]) == 0
    assert (sharded / part / "resumed/checkpoints/iter_000000008/shard_00001.ckpt").exists()
    assert_same(sharded / part / "resumed", sharded / part / "unbroken", 0)
    assert_same(sharded / part / "resumed", tmp_path, 1e-4)


def test_the_condition_steers_generate_and_the_command(tmp_path, capsys):
    settings = {"trainer.max_steps": 150, "preview": None, "data.batch_size": 8, "checkpoint.every_n": 0}
    assert main(arguments(tmp_path, PARTS["condition"] | settings | {"validation": None})) == 0
    module = load_module(tmp_path)
    clips = module.generate(["", ""], steps=8, extra_inputs={"pose": np.array([[0.1], [0.9]])})
    assert clips[1].float().mean() - clips[0].float().mean() > 100  # it is 192 in the data

    save_file({"pose": torch.tensor([[0.1]])}, tmp_path / "pose.safetensors")
    sample = ["sample", str(tmp_path), "--steps=8", "--guidance=0", "--num_frames=4", f"--out={tmp_path}/a.png"]
    assert main([*sample, f"--extra_inputs={tmp_path}/pose.safetensors"]) == 0
    alone = module.generate("", steps=8, extra_inputs={"pose": [[0.1]]})[0]
    assert np.array_equal(Image.open(tmp_path / "a.png"), torch.cat(alone.unbind(1), -1).permute(1, 2, 0))
    assert main(sample) == 2 and "lacks pose" in capsys.readouterr().err
    with pytest.raises(InputError, match="a row for each prompt"):
        module.generate("", extra_inputs={"pose": torch.zeros(2, 1)})
    with pytest.raises(InputError, match="The batch lacks pose"):
        module.loss({"video": torch.zeros(1, 3, 2, 8, 8)})


def test_lora_adapts_a_networks_own_projections():
    module = DiffusionModule(net=own_network.ConvNet(), lora=LoRA(targets=["from_text"]))
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    assert trained == ["net.from_text.lora_A.weight", "net.from_text.lora_B.weight"]
    with pytest.raises(InputError, match="no layer is called to_q; choose from from_text"):
        DiffusionModule(net=own_network.ConvNet(), lora=LoRA())


def test_samples_of_one_bucket_that_differ_are_named():
    class Mixed(own_source.Fades):
        def bucket(self, index):
            return "all"

    data = StreamDataModule(Mixed(2), batch_size=2)
    data.setup()
    with pytest.raises(RuntimeError, match=r"[01], [01] differ in video"):
        next(iter(data.train_dataloader()))


class OneShare(DDPStrategy):
    distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}


def ranks_that_share_their_samples(folder):
    settings = {"trainer.devices": 2, "trainer.strategy": OneShare, "trainer.max_steps": 8}
    trainer, model, data = build("quickstart", options(folder, settings | {"model.optimizer.eps": 1e-4}))
    trainer.fit(model, datamodule=data)


@pytest.mark.slow
def test_a_strategy_says_which_share_of_the_stream_a_rank_reads(tmp_path):
    assert main(arguments(tmp_path / "single", {"trainer.max_steps": 8, "model.optimizer.eps": 1e-4})) == 0
    on_ranks(2, ranks_that_share_their_samples, tmp_path / "shared")
    assert_same(tmp_path / "shared", tmp_path / "single", 1e-6)


def test_a_batch_passes_through_each_package_once(tmp_path):
    """From the files to the loss, no call leads back into a package that it came through."""
    _, model, data = build("quickstart", options(tmp_path))
    model.configure_model()
    data.setup()
    routes = set()

    def trace(frame, event, _):
        route = []
        while event == "call" and frame:
            top, _, rest = frame.f_globals.get("__name__", "").partition(".")
            package = rest.partition(".")[0]
            if top == "lightning_cosmos" and package not in ("contracts", "errors", "internals", *route[:1]):
                route.insert(0, package)
            frame = frame.f_back
        routes.add(tuple(route))

    batches = iter(data.train_dataloader())
    sys.setprofile(trace)
    try:
        model.training_step(next(batches), 0)
    finally:
        sys.setprofile(None)
    assert {("data", "media", "storage"), ("modules", "diffusion", "networks", "kernels")} <= routes
    assert [route for route in routes if len(set(route)) < len(route)] == []
