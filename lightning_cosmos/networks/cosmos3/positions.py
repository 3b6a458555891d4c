"""Where tokens are in time, height and width, and the rotary embedding of that. All in float32.

Text token i is at (i, i, i). Frames and actions start a margin after the text's end, so their places depend on each
sample's caption. Times are near 15,000, where float32 has steps of 0.001: the order of the arithmetic matters.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Config = Mapping[str, Any]


def rope_table(positions_S3: Tensor, config: Config) -> Tensor:
    """Cosines and sines, (S, 2, head_dim / 2). Waves take turns in time, height and width; the slowest are time's."""
    head_dim, (_, for_height, for_width) = config["head_dim"], config["rope_axes_dim"]
    waves = torch.arange(head_dim // 2, device=positions_S3.device)
    frequencies = 1.0 / config["rope_theta"] ** ((2 * waves).float() / head_dim)
    axes = ((waves % 3 == 1) & (waves < 3 * for_height)) + 2 * ((waves % 3 == 2) & (waves < 3 * for_width))
    angles = positions_S3[:, axes] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def text_rope(tokens: int, config: Config, device: torch.device) -> Tensor:
    return rope_table(torch.arange(tokens, device=device, dtype=torch.float32)[:, None].expand(-1, 3), config)


def video_positions(grid: tuple[int, int, int], lengths_B: Tensor, fps_B: Tensor, config: Config) -> Tensor:
    """(B, frames × rows × columns, 3)."""
    return _positions(grid, 0, config["base_fps"], lengths_B, fps_B, config)


def action_positions(rows: int, state_rows: int, lengths_B: Tensor, fps_B: Tensor, config: Config) -> Tensor:
    """(B, rows, 3). An action is at the time of the frame that it leads to, and a state at that of the first frame."""
    latent_fps = config["base_fps"] / config["temporal_compression"]
    return _positions((rows, 1, 1), 1 - state_rows, latent_fps, lengths_B, fps_B, config)


def _positions(
    grid: tuple[int, int, int], first: int, per_second: float, lengths_B: Tensor, fps_B: Tensor, config: Config
) -> Tensor:
    steps, rows, columns = (torch.arange(size, device=lengths_B.device, dtype=torch.float32) for size in grid)
    start_B = (lengths_B + config["unified_3d_mrope_temporal_modality_margin"]).float()[:, None, None, None]
    time = (steps + first)[:, None, None]
    if config["enable_fps_modulation"] and grid[0] > 1:
        time = time / fps_B.float()[:, None, None, None] * per_second
    corner = 0 if config["unified_3d_mrope_reset_spatial_ids"] else start_B
    axes = torch.broadcast_tensors(time + start_B, rows[:, None] + corner, columns + corner)
    return torch.stack(axes, dim=-1).flatten(1, 3)
