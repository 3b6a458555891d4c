"""LightningModules, and the learning-rate schedule of Cosmos."""

from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.loading import load_module
from lightning_cosmos.modules.schedules import LambdaLinear

__all__ = ["CosmosModule", "DiffusionModule", "LambdaLinear", "load_module"]
