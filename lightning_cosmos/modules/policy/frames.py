"""Between a robot's pictures and numbers, and latent frames. Training and acting both go through here."""

import torch
from torch import Tensor

from lightning_cosmos import robot as keys
from lightning_cosmos.contracts import Batch
from lightning_cosmos.errors import require
from lightning_cosmos.modules.policy.layout import LossMasks, tables_of
from lightning_cosmos.networks import Tokenizer
from lightning_cosmos.robot import Robot
from lightning_cosmos.slots import Slot, read_back, tiled

_KEYS = {"proprio": keys.PROPRIO, "action": keys.ACTIONS, "future_proprio": keys.FUTURE_PROPRIO, "value": keys.VALUE}
_SMALLEST_RANGE = 1e-6  # relative; below it a dimension differs only by rounding
_SMALLEST_SHARE = 1e-3  # of the range, between the quantiles


class Scale:
    """Each dimension's range as -1 to 1, unclipped. A constant dimension becomes 0, and comes back as its constant."""

    def __init__(self, robot: Robot, part: str, device: torch.device, by_quantiles: bool = False) -> None:
        """`by_quantiles` leaves 1% out at each end, unless that is all that varies."""

        def ends(*names: str) -> Tensor:
            return torch.tensor([robot.statistics[f"{part}_{name}"] for name in names], dtype=torch.float64)

        low, high = ends("min", "max")
        if by_quantiles:
            inner = ends("q01", "q99")
            low, high = torch.where(inner[1] - inner[0] > _SMALLEST_SHARE * (high - low), inner, ends("min", "max"))
        centre, half = (high + low) / 2, (high - low) / 2
        varies = half > _SMALLEST_RANGE * centre.abs()
        parts = torch.stack([centre, half * varies, torch.where(varies, 1 / half, 0)])
        self.centre, self.half, self.inverse = parts.float().to(device)

    def normalised(self, values: Tensor) -> Tensor:
        return (values - self.centre) * self.inverse

    def restored(self, values: Tensor) -> Tensor:
        return values * self.half + self.centre


class Frames:
    def __init__(
        self, robot: Robot, slots: tuple[Slot, ...], tokenizer: Tokenizer, masks: LossMasks, device: torch.device
    ) -> None:
        self.robot, self.slots, self.tokenizer, self.device = robot, slots, tokenizer, device
        self.size = (len(slots), *tokenizer.latent_size(1, robot.height, robot.width)[1:])
        with torch.inference_mode(False):  # they may be made in validation, and used in training
            self.tables = tables_of(slots, masks, device)
            state, actions = Scale(robot, "proprio", device), Scale(robot, "actions", device)
        self._scales = {"proprio": state, "future_proprio": state, "action": actions}
        room, most = tokenizer.channels * self.size[1] * self.size[2], max(slot.numbers for slot in slots)
        require(
            most <= room,
            f"A chunk or state of {most} numbers does not fit in a latent frame of {room}. Raise --data.height and "
            "--data.width, or lower --data.chunk_size.",
        )

    def places(self, *parts: str) -> list[int]:
        return [place for place, slot in enumerate(self.slots) if slot.part in parts]

    def encoded(self, pictures_BCPHW: Tensor, count: int | None = None) -> Tensor:
        """The latents before any vector is put in. Only `count` frames are encoded, and the others are zeros.

        By default those after the last picture are left out: vectors will replace them, and the tokenizer is causal.
        """
        (B, C, _, H, W), places = pictures_BCPHW.shape, self.places("picture", "future_picture")
        first, count = places[0], count or places[-1] + 1
        clip = pictures_BCPHW.new_zeros(B, C, count - first, H, W)
        for place, picture in zip(places, pictures_BCPHW.unbind(2), strict=False):
            clip[:, :, place - first] = picture
        copies = self.tokenizer.temporal  # the blank, which comes first if there are several, stays a single frame
        black = 1 + (first - 1) * copies if first else 0
        latents = self.tokenizer.encode_after_black(clip.repeat_interleave(copies, 2) if copies > 1 else clip, black)
        return torch.nn.functional.pad(latents, (0,) * 5 + (self.size[0] - count,))

    def inject(self, latents: Tensor, batch: Batch, state_noise: Tensor | None = None) -> Tensor:
        """Overwrite the frames of those vectors that the batch has."""
        for place, slot in enumerate(self.slots):
            if (values := batch.get(_KEYS.get(slot.part, ""))) is not None:
                problem = f"The batch's {_KEYS[slot.part]} is {tuple(values.shape)}"
                require(
                    values[0].numel() == slot.numbers, f"{problem}; this policy takes (B, {slot.rows}, {slot.width})."
                )
                values = values.reshape(-1, slot.rows, slot.width)
                values = self._scales[slot.part].normalised(values) if slot.part in self._scales else values
                if slot.part == "proprio" and state_noise is not None:
                    values = values + state_noise.view_as(values)
                latents[:, :, place] = tiled(values, latents[:, :, place])
        return latents

    def with_tiled_noise(self, noise: Tensor) -> Tensor:
        """All copies of a number get the same noise, so that their mean is as noisy as the noise level says."""
        for place, slot in enumerate(self.slots):
            if slot.numbers:
                noise[:, :, place] = tiled(noise[:, :, place].flatten(1)[:, : slot.numbers], noise[:, :, place])
        return noise

    def vector(self, latents: Tensor, part: str) -> Tensor:
        """(B, rows, width), in the dataset's units. The value is a share from 0 to 1."""
        (place,) = self.places(part)
        values = read_back(latents[:, :, place], self.slots[place])
        return ((values + 1) / 2).clamp(0, 1) if part == "value" else self._scales[part].restored(values)

    def decoded(self, latents: Tensor, before_injection: Tensor, part: str) -> Tensor:
        """That part's pictures, uint8 (B, 3, P, H, W). A causal decoder would smear the vectors into them."""
        pictures, wanted = self.places("picture", "future_picture"), self.places(part)
        clean = before_injection[:, :, : wanted[-1] + 1].clone()
        kept = [place for place in pictures if place <= wanted[-1]]
        clean[:, :, kept] = latents[:, :, kept]
        return self.tokenizer.decode(clean)[:, :, [1 + (place - 1) * self.tokenizer.temporal for place in wanted]]
