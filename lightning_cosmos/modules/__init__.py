"""LightningModules, the learning-rate schedule of Cosmos, and an optimizer."""

from typing import TYPE_CHECKING

from lightning_cosmos import _on_first_use
from lightning_cosmos.modules.actions.cosmos3 import Cosmos3ActionModule
from lightning_cosmos.modules.actions.module import ActionModule
from lightning_cosmos.modules.base import CosmosModule
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.inputs import ModelInputs
from lightning_cosmos.modules.long_video import generate_chunks
from lightning_cosmos.modules.muon import Muon
from lightning_cosmos.modules.policy.augmentation import Augmentation
from lightning_cosmos.modules.policy.module import PolicyModule
from lightning_cosmos.modules.released import released_module
from lightning_cosmos.modules.schedules import LambdaCosine, LambdaLinear

if TYPE_CHECKING:
    from lightning_cosmos.runs.exporting import export_run
    from lightning_cosmos.runs.loading import load_module

__all__ = ["CosmosModule", "DiffusionModule", "LambdaLinear", "ModelInputs", "export_run", "load_module"]
__all__ += ["Augmentation", "LambdaCosine", "Muon", "PolicyModule", "generate_chunks", "released_module"]
__all__ += ["ActionModule", "Cosmos3ActionModule"]
__getattr__ = _on_first_use(export_run="runs.exporting", load_module="runs.loading")
