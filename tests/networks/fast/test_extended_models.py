"""Whatever users add to a run, rounded weights and CUDA graphs give the gradients of plain autocast, or refuse."""

import functools
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from lightning_cosmos import InputError, contracts
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT, LoRA
from lightning_cosmos.networks.fast import working_weights
from tests.networks.fast.tapes import Tape, use_tapes
from tests.toy import make_trainer

PATHS = ["rounded", "cpu graphs", pytest.param("cuda graphs", marks=pytest.mark.gpu)]


class Model(DiffusionModule):
    batch_size = 2

    def __init__(self, **options):
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_embed_dim": 16, "adaln_lora_dim": 4}
        net = CosmosDiT(in_channels=4, out_channels=3, num_layers=2, **sizes)
        super().__init__(net=net, optimizer=functools.partial(torch.optim.SGD, lr=0.05), **options)
        for parameter in net.parameters():  # some start at zero, which would hide others' gradients
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.seen = []

    @property
    def first(self):
        return self.net.transformer_blocks[0]

    def train_dataloader(self):
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
        samples = [{"video": draw(3, 2, 4, 4), contracts.TEXT_EMBEDDINGS: draw(5, 16)} for _ in range(64)]
        return DataLoader(samples, self.batch_size)

    def on_before_optimizer_step(self, optimizer):
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters()]
        self.seen.append(torch.cat([gradient.flatten() for gradient in gradients]))


class AddedWeight(Model):
    def __init__(self, **options):
        super().__init__(**options)
        for block in self.net.transformer_blocks:
            block.ff.gain = nn.Parameter(torch.ones(32))
            block.ff.forward = lambda *args, ff=block.ff: type(ff).forward(ff, *args) * ff.gain


class TiedWeights(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.net.transformer_blocks[1].attn1 = self.first.attn1


class ParametrizedWeight(Model):
    def __init__(self, **options):
        super().__init__(**options)
        nn.utils.parametrizations.weight_norm(self.first.attn1.to_v)


class OwnBlock(Model):
    class Skipping(nn.Module):
        def forward(self, x, text, lengths, time, shared, rope):
            return x

    def __init__(self, **options):
        super().__init__(**options)
        self.net.transformer_blocks.append(self.Skipping())


class Adapters(Model):
    targets = LoRA().targets

    def __init__(self, **options):
        super().__init__(lora=LoRA(rank=2, alpha=3, targets=self.targets), **options)
        self.configure_model()
        for parameter in filter(lambda each: each.requires_grad, self.parameters()):
            parameter.data += 0.2 * torch.randn_like(parameter)


class SomeAdapters(Adapters):
    targets = ("to_q", "to_v", "ff.net.2")


class AdaptersAndBase(Adapters):
    def __init__(self, **options):
        super().__init__(**options)
        self.requires_grad_(True)


class LoadsAnotherBase(Adapters):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.net.load_state_dict({name: weight / 2 for name, weight in self.net.state_dict().items()})


class FreezesInsideAnUpdate(Model):
    def on_train_batch_start(self, batch, batch_idx):
        self.first.attn1.requires_grad_(batch_idx % 3 != 1)


class LoadsInsideAnUpdate(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.net.load_state_dict({name: weight / 2 for name, weight in self.net.state_dict().items()})


class FindsItsBatchSize(Model):
    validation_step = None  # the finder would ask for its loader

    def configure_callbacks(self):
        return [BatchSizeFinder(), LambdaCallback(on_train_start=lambda *_: self.seen.clear())]

    def on_before_backward(self, loss):
        if self.batch_size > 4:
            raise RuntimeError("CUDA out of memory.")


class LossOnFeatures(Model):
    def loss(self, batch):
        features = []
        with self.first.register_forward_hook(lambda block, inputs, output: features.append(output)):
            return super().loss(batch)["loss"] + features[0].float().square().mean()


class SkipsANaN(Model):
    def training_step(self, batch, batch_idx):
        if batch_idx == 1:  # of a new shape
            batch = batch | {"video": batch["video"][:, :, :1] * torch.nan}
        result = super().training_step(batch, batch_idx)
        return result if result["loss"].isfinite() else None


class ProbesAWeight(Model):
    def on_before_backward(self, loss):
        torch.autograd.grad(loss, self.first.attn1.to_q.weight, retain_graph=True)


class ProbesItsInput(Model):
    def loss(self, batch):
        video = batch["video"].clone().requires_grad_()
        torch.autograd.grad(super().loss(batch | {"video": video})["loss"], video)
        return super().loss(batch)


class PenalisesItsSlope(Model):
    def loss(self, batch):
        video = batch["video"].clone().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            loss = super().loss(batch | {"video": video})["loss"]
        return loss + torch.autograd.grad(loss, video, create_graph=True)[0].square().sum()


class OwnStep(Model):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)


@pytest.fixture
def gradients(path, monkeypatch):
    if path == "cpu graphs":
        use_tapes(monkeypatch)

    def train(model, *callbacks):
        settings = {"precision": "bf16-mixed", "accumulate_grad_batches": 3, "max_steps": 3, "limit_val_batches": 0}
        make_trainer(*callbacks, accelerator="gpu" if "cuda" in path else "cpu", devices=1, **settings).fit(model)
        return torch.stack(model.seen)

    return train


def assert_same(actual, expected, path):
    # A GPU adds up in float32 what autocast rounds to bf16 first.
    assert (actual - expected).norm() <= (0.02 if "cuda" in path else 0) * expected.norm()
    assert expected.any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "model",
    [
        *(AddedWeight, TiedWeights, ParametrizedWeight, OwnBlock),
        *(FreezesInsideAnUpdate, LoadsInsideAnUpdate, FindsItsBatchSize, LossOnFeatures),
    ],
)
def test_the_gradients_are_those_of_autocast(gradients, path, model):
    assert_same(gradients(model(cuda_graphs=True)), gradients(model()), path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", [Adapters, SomeAdapters, AdaptersAndBase, LoadsAnotherBase])
def test_adapters_in_one_product_with_their_matrix_differ_only_by_rounding(gradients, path, model):
    fast, plain = gradients(model(cuda_graphs=True)), gradients(model())
    assert 0 < (fast - plain).norm() < 0.03 * plain.norm()
    assert bool(Tape.replays) or path != "cpu graphs"


@pytest.mark.parametrize("path", PATHS[:2])
def test_frozen_matrices_are_cast_to_fp8_once_for_a_run(gradients, path, monkeypatch):
    plain, casts = gradients(Adapters(fp8=True)), Mock(wraps=working_weights.cast_weight)
    monkeypatch.setattr(working_weights, "cast_weight", casts)
    fast = gradients(Adapters(fp8=True, cuda_graphs=True))
    assert 0 < (fast - plain).norm() < 0.15 * plain.norm()
    assert casts.call_count == 6 * (2 if path == "rounded" else 3)  # graphs also warm up on a block


@pytest.mark.parametrize("path", [PATHS[0], PATHS[2]])
def test_a_skipped_batch_leaves_no_nan(gradients, path):
    assert_same(gradients(SkipsANaN(cuda_graphs=True)), gradients(SkipsANaN()), path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("model", [ProbesAWeight, ProbesItsInput])
def test_asking_for_a_gradient_adds_to_none(gradients, path, model):
    if path == "rounded":
        assert_same(gradients(model(cuda_graphs=True)), gradients(Model()), path)
    else:
        with pytest.raises(InputError, match="torch.autograd.grad"):
            gradients(model(cuda_graphs=True))


@pytest.mark.parametrize("path", PATHS[:2])
def test_second_derivatives_are_refused_unless_speed_is_not_asked_for(gradients, path):
    assert not torch.allclose(gradients(PenalisesItsSlope()), gradients(Model()))
    with pytest.raises(InputError, match="econd derivatives"):
        gradients(PenalisesItsSlope(cuda_graphs=True))


@pytest.mark.parametrize("path", PATHS[:2])
def test_a_step_that_catches_a_failed_rounding_goes_on(gradients, path, monkeypatch):
    class Retrying(Model):
        def training_step(self, batch, batch_idx):
            try:
                return super().training_step(batch, batch_idx)
            except torch.OutOfMemoryError:
                return super().training_step(batch, batch_idx)

    def fail_once(*args, round_stack=working_weights._round):
        calls.append(args)
        if len(calls) == 15:
            raise torch.OutOfMemoryError
        return round_stack(*args)

    calls = []
    monkeypatch.setattr(working_weights, "_round", fail_once)
    assert_same(gradients(Retrying(cuda_graphs=True)), gradients(Model()), path)
    assert len(calls) > 15


@pytest.mark.parametrize("path", ["cpu graphs"])
def test_an_own_training_step_keeps_the_noise_and_hears_that_it_has_no_graphs(gradients, path, capsys):
    assert_same(gradients(OwnStep(cuda_graphs=True)), gradients(Model()), path)
    assert capsys.readouterr().out.count("cuda_graphs is not used") == 1 and not Tape.replays
