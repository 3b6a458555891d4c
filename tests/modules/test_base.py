import functools

import pytest
import torch
from torch import nn

from lightning_cosmos.callbacks import Checkpointer, LossRecord
from lightning_cosmos.checkpoints import find_checkpoint
from lightning_cosmos.diffusion import EDM
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import CosmosModule, DiffusionModule, LambdaLinear
from lightning_cosmos.networks import CosmosDiT, HashTextEncoder
from tests.toy import Batches, flat_weights, make_trainer, toy_data, toy_loader


class Regressor(CosmosModule):
    def __init__(self, width: int = 8, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters("width")
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(4, width), nn.Tanh()), nn.Linear(width, 1)])

    def loss(self, batch):
        return (self.layers[1](self.layers[0](batch[0])) - batch[1]).square().mean()


@pytest.mark.parametrize("recompute", [False, True, "selective"])
def test_any_model_trains_as_in_a_plain_loop(recompute):
    schedule = functools.partial(LambdaLinear, warm_up_steps=2, f_start=0.5)
    model = Regressor(scheduler=schedule, activation_checkpointing=recompute)
    calls = []
    model.layers[0][1].register_forward_pre_hook(lambda *_: calls.append(1))
    make_trainer(max_steps=4, accumulate_grad_batches=2).fit(model, toy_loader())
    assert len(calls) == (16 if recompute else 8)

    plain, (x, y) = Regressor().double(), toy_data()
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.99), weight_decay=0.1)
    for step, factor in enumerate([0.5, 0.75, 1, 1]):
        optimizer.param_groups[0]["lr"] = 1e-4 * factor
        optimizer.zero_grad()
        plain.loss((x[8 * step : 8 * step + 8].double(), y[8 * step : 8 * step + 8].double())).backward()
        optimizer.step()
    torch.testing.assert_close(flat_weights(model), flat_weights(plain).float(), rtol=0, atol=2e-7)


def test_lambda_linear():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=2.0)
    schedule, rates = LambdaLinear(optimizer, [2, 2], [4, 6], 0.0, [1.0, 0.5], [0.5, 0.1]), []
    for _ in range(12):
        rates.append(optimizer.param_groups[0]["lr"] / 2)
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.25, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1])
    with pytest.raises(InputError, match="each cycle"):
        LambdaLinear(optimizer, [1, 2], [5])


def test_memory_format():
    model = Regressor(memory_format="channels_last")
    model.image, model.video = nn.Conv2d(2, 3, 3), nn.Conv3d(2, 3, 3)
    model.configure_model()
    assert model.image.weight.stride()[1] == 1 and model.video.weight.is_contiguous()


def test_other_strategies_are_refused():
    from lightning.pytorch.strategies import ModelParallelStrategy

    model = Regressor()
    model.trainer = make_trainer(strategy=ModelParallelStrategy())
    with pytest.raises(InputError, match="ModelParallelStrategy is not supported"):
        model.configure_model()


def tiny_diffusion(**options):
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1, "adaln_lora_dim": 2, "mlp_ratio": 1.0}
    torch.manual_seed(0)
    net = CosmosDiT(in_channels=4, out_channels=3, text_embed_dim=4, **sizes)
    return DiffusionModule(net=net, objective=EDM(p_std=0.7), text_encoder=HashTextEncoder(dim=4), **options)


def clips():
    return Batches([{"video": torch.full((2, 3, 2, 4, 4), 200, dtype=torch.uint8), "ai_caption": ["a", "b"]}] * 4)


@pytest.mark.parametrize(
    "optimizer", [functools.partial(torch.optim.SGD, lr=0.3), lambda p: torch.optim.SGD(p, lr=0.3)]
)
@pytest.mark.parametrize("make, data", [(functools.partial(Regressor, 5), toy_loader), (tiny_diffusion, clips)])
def test_a_module_built_in_python_reopens_with_weights_only(tmp_path, make, data, optimizer):
    model = make(optimizer=optimizer)
    make_trainer(Checkpointer(), max_steps=2, default_root_dir=tmp_path).fit(model, data())
    reopened = type(model).load_from_checkpoint(find_checkpoint(tmp_path), weights_only=True)
    assert torch.equal(flat_weights(reopened), flat_weights(model))
    assert getattr(reopened, "objective", None) == getattr(model, "objective", None)
    if isinstance(optimizer, functools.partial):
        assert reopened.configure_optimizers().defaults["lr"] == 0.3


def test_someone_elses_batches_get_new_noise_in_training_and_fixed_noise_in_validation():
    batches, trainer = clips(), make_trainer(LossRecord(), log_every_n_steps=1, val_check_interval=2)
    trainer.fit(tiny_diffusion(optimizer=functools.partial(torch.optim.SGD, lr=0.0)), batches, batches)
    assert len(set(trainer.logger.column("train/loss").values())) == 4
    assert trainer.logger.rows[2]["val/loss"] == trainer.logger.rows[4]["val/loss"]
    assert batches.batches[0].keys() == {"video", "ai_caption"} and (batches.batches[0]["video"] == 200).all()
