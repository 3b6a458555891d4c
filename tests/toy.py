"""A stranger's project: a model and data that know nothing of Cosmos."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Toy(LightningModule):
    def __init__(self, lr=0.05, optimizer="SGD", **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.optimizer_name, self.options = optimizer, {"lr": lr, **options}

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return (self(x) - y).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return getattr(torch.optim, self.optimizer_name)(self.parameters(), **self.options)


def toy_data(count=64):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 4, generator=generator)
    return x, 3 * x.sum(1, keepdim=True)


def toy_loader(count=64, batch_size=4):
    return DataLoader(TensorDataset(*toy_data(count)), batch_size=batch_size)


class Scripted(LightningModule):
    """Returns the loss that each batch names, with the gradient that it names."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        slope = (self.weight - self.weight.detach()).sum() * batch.get("gradient", 1.0)
        return {"loss": slope + batch["loss"], "edm_loss": torch.tensor(batch["loss"] / 10)}

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def scripted(*rows):
    """Batches from (key, size, loss[, gradient])."""
    batches = [{r[0]: torch.zeros(r[1]), "loss": float(r[2]), "gradient": float(r[3]) if r[3:] else 1.0} for r in rows]
    return Batches(batches)


class Batches:
    """An iterable that Lightning neither takes for several loaders nor splits between ranks."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows, self.hyperparameters = {}, {}

    def log_metrics(self, metrics, step=None):
        self.rows.setdefault(step, {}).update(metrics)

    def log_hyperparams(self, params):
        self.hyperparameters.update(params)

    def column(self, key):
        return {step: row[key] for step, row in self.rows.items() if key in row}


class FailAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, pl_module, loss):
        if trainer.global_step == self.step:
            raise ZeroDivisionError("on purpose")


def make_trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": Rows(),
        "enable_checkpointing": any(type(callback).__name__.count("Checkpoint") for callback in callbacks),
        "enable_progress_bar": any("ProgressBar" in type(callback).__name__ for callback in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 2,
    }
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    return Trainer(callbacks=list(callbacks), **{**defaults, **options})


def flat_weights(module):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in module.parameters()])
