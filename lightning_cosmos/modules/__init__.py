"""LightningModules, the learning-rate schedule of Cosmos, and the ways from a run to its weights."""

from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.exporting import export_run
from lightning_cosmos.modules.loading import load_module
from lightning_cosmos.modules.schedules import LambdaLinear

__all__ = ["CosmosModule", "DiffusionModule", "LambdaLinear", "export_run", "load_module"]
