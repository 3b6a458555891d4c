"""Noisy actions as further latent frames, so that the one training step and the one sampler work on both.

The numbers lie in a row, and the rest of their frames is zero: in the latents, the noise and the prediction.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class ActionFrames(NamedTuple):
    video_frames: int
    rows: int  # one action for each frame after the first
    width: int

    def joined(self, video_BCTHW: Tensor, actions_BKA: Tensor) -> Tensor:
        (B, C, _, H, W), numbers = video_BCTHW.shape, actions_BKA.flatten(1).to(video_BCTHW.dtype)
        frames = F.pad(numbers, (0, -numbers.shape[1] % (C * H * W))).view(B, -1, C, H, W)
        return torch.cat([video_BCTHW, frames.transpose(1, 2)], dim=2)

    def apart(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        numbers = latents[:, :, self.video_frames :].transpose(1, 2).flatten(1)[:, : self.rows * self.width]
        return latents[:, :, : self.video_frames], numbers.unflatten(1, (self.rows, self.width))

    def weights(self, latents: Tensor, state_rows: int, action_weight: float) -> Tensor:
        """They make the mean over all frames the video's mean plus the actions', in which a state row counts too."""
        B, C, T, H, W = latents.shape
        of_actions = action_weight * T * math.prod((C, H, W)) / ((self.rows + state_rows) * self.width)
        is_video = torch.arange(T, device=latents.device) < self.video_frames
        return torch.where(is_video, T / self.video_frames, of_actions).expand(B, T)

    def denoiser(self, net: Callable[..., Any], action_dim: int, domain: int, denoises: bool) -> Callable[..., Tensor]:
        """A `Cosmos3DiT` as a network of such latents. If it `denoises` no actions, they come as an argument."""

        def call(x: Tensor, timestep: Tensor, text: Tensor, *, condition_mask: Tensor, **extra: Any) -> Tensor:
            video, actions = self.apart(x) if denoises else (x, extra.pop("actions"))
            state = [extra.pop("state")] if "state" in extra else []
            rows = torch.cat(
                [F.pad(each.to(x.dtype), (0, action_dim - each.shape[2])) for each in (*state, actions)], 1
            )
            given_K = torch.arange(rows.shape[1], device=x.device) < (len(state) if denoises else rows.shape[1])
            velocities = net(
                video,
                timestep[:, : self.video_frames],
                text,
                condition_mask=condition_mask[:, : self.video_frames],
                actions=rows,
                action_timestep=timestep[:, -1],
                action_mask=given_K.expand(len(x), -1),
                action_domain=torch.full((len(x),), domain, device=x.device),
                state_rows=len(state),
                **extra,
            )
            return (
                self.joined(velocities[0], velocities[1][:, len(state) :, : self.width]) if denoises else velocities[0]
            )

        return call
