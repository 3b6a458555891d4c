"""A network from outside the package."""

import torch
from torch import nn

from lightning_cosmos.networks import Network, Projection


class ConvNet(Network):
    def __init__(self, width: int = 8, depth: int = 2, text_width: int = 32):
        super().__init__()
        self.stem, self.head = nn.Conv3d(5, width, 1), nn.Conv3d(width, 3, 1)
        self.from_text = Projection(text_width, width)
        self.layers = nn.ModuleList(nn.Conv3d(width, width, 3, padding=1) for _ in range(depth))

    def forward(self, x, timestep, text, *, condition_mask, padding_mask):
        marks = torch.stack([timestep, condition_mask.to(x.dtype)], 1)[..., None, None].expand(-1, -1, *x.shape[2:])
        x = self.stem(torch.cat([x, marks], 1)) + self.from_text(text.mean(1))[:, :, None, None, None]
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x)
