"""Objectives, conditioning and samplers: tensors in, tensors out."""

from lightning_cosmos.diffusion.conditioning import Conditioning
from lightning_cosmos.diffusion.cosmos3_flow import Cosmos3Flow
from lightning_cosmos.diffusion.edm import EDM
from lightning_cosmos.diffusion.objective import Objective
from lightning_cosmos.diffusion.policy_edm import PolicyEDM
from lightning_cosmos.diffusion.rectified_flow import RectifiedFlow

__all__ = ["EDM", "Conditioning", "Cosmos3Flow", "Objective", "PolicyEDM", "RectifiedFlow"]
