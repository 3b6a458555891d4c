"""An extra condition from outside the package: `extra_inputs=["pose"]` brings it here."""

from torch import nn

from lightning_cosmos.networks import CosmosDiT


class PoseDiT(CosmosDiT):
    def __init__(self, pose_width: int = 1, **kwargs):
        super().__init__(**kwargs)
        width = self.config["text_embed_dim"]
        self.pose = nn.Sequential(nn.Linear(pose_width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x, timestep, text, *, pose, **masks):
        return super().forward(x, timestep, text + self.pose(pose)[:, None], **masks)
