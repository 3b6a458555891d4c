from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import require
from lightning_cosmos.kernels.cross_attention import text_lengths
from lightning_cosmos.kernels.modulation import add_and_modulate
from lightning_cosmos.networks import weight_files
from lightning_cosmos.networks.network import Network, Pretrained
from lightning_cosmos.networks.policy.stem import Stem
from lightning_cosmos.networks.predict.layers import AdaLN, Block, TimeEmbedding
from lightning_cosmos.networks.sources import locate
from lightning_cosmos.parallel import sharding
from lightning_cosmos.slots import Slot, read_back, tiled

_TIME_SCALE = 8  # the sinusoids' shortest wave would otherwise be longer than the range of timesteps
_STARTS_AT_ZERO = ("linear_2.weight", "second.weight", "_out.weight", "picture_gains.weight", "lora_B.weight", "bias")


class PolicyDiT(Network):
    """A small transformer for a `PolicyModule` that trains from scratch, with the blocks of `CosmosDiT`.

    It has what the released models lack: a convolutional stem, learned positions, and one token for each action or
    state instead of a whole frame of copies. It therefore learns from few demonstrations, on a CPU if need be.

    Args:
        channels: Of the latents; 3 on pixels.
        num_attention_heads: The width is this times `attention_head_dim`.
        attention_head_dim: An even number.
        num_layers: Transformer blocks.
        mlp_ratio: The feed-forward width, as a multiple of the width.
        text_embed_dim: Width of the text embeddings.
        adaln_lora_dim: Rank of the per-layer modulation.
        stem_channels: Of the stem's stages, each of which halves the picture.
        stem_blocks: Residual blocks in each stage but the first.
        keypoints: Points that the stem finds in a picture. Together they are one token.
        grid: A picture also gives this many tokens squared, of pooled features.
        patch_size: Of a future picture's tokens.
        max_vector_width: The widest action or state.
        max_tokens: Of one sample.
        meta_init: Allocate no weights yet. A `CosmosModule` then makes them on each rank's device, after sharding.
    """

    reads_slots = True

    def __init__(
        self,
        *,
        channels: int = 3,
        num_attention_heads: int = 4,
        attention_head_dim: int = 64,
        num_layers: int = 6,
        mlp_ratio: float = 4.0,
        text_embed_dim: int = 64,
        adaln_lora_dim: int = 64,
        stem_channels: Sequence[int] = (32, 64, 128),
        stem_blocks: int = 1,
        keypoints: int = 32,
        grid: int = 0,
        patch_size: int = 16,
        max_vector_width: int = 64,
        max_tokens: int = 512,
        meta_init: bool = False,
    ) -> None:
        super().__init__()
        sizes = [channels, num_attention_heads, attention_head_dim, num_layers, text_embed_dim, adaln_lora_dim]
        sizes += [*stem_channels, len(stem_channels), patch_size, max_vector_width, max_tokens, keypoints + grid]
        is_sound = min(sizes) > 0 and min(keypoints, grid) >= 0 and attention_head_dim % 2 == 0
        require(is_sound, "PolicyDiT: use positive sizes, an even attention_head_dim, and keypoints or a grid.")
        width, device = num_attention_heads * attention_head_dim, torch.empty(0).device
        self.head_dim, self.patch_size, self.text_width = attention_head_dim, patch_size, text_embed_dim
        self.init_seed = int(torch.randint(1 << 62, (), device="cpu"))
        with torch.device("meta"):
            self.stem = Stem(channels, stem_channels, stem_blocks, keypoints, grid, width)
            self.vector_in = nn.Linear(max_vector_width, width)
            self.patch_in = nn.Linear(2 * channels * patch_size**2, width)
            self.positions = nn.Parameter(torch.empty(max_tokens, width))
            self.given_mark = nn.Parameter(torch.empty(1, width))
            self.time_embed = TimeEmbedding(width)
            self.per_token = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            self.from_text = nn.Linear(text_embed_dim, width)
            self.summary = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            self.transformer_blocks = nn.ModuleList(
                Block(num_attention_heads, attention_head_dim, text_embed_dim, mlp_ratio, adaln_lora_dim)
                for _ in range(num_layers)
            )
            self.norm_out = AdaLN(width, adaln_lora_dim, parts=2)
            self.vector_out = nn.Linear(width, max_vector_width)
            self.patch_out = nn.Linear(width, channels * patch_size**2)
            self.picture_gains = nn.Linear(width, 2)
        if not meta_init and device.type != "meta":
            self.to_empty(device=device)
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each tensor has a seed of its own, so that the weights are the same however they are sharded."""
        for name, parameter in self.named_parameters():
            part = sharding.local(parameter)
            if name.endswith(_STARTS_AT_ZERO) and "t_embedder" not in name:
                part.zero_()
            elif parameter.ndim < 2:
                part.fill_(1.0)
            else:
                generator = torch.Generator(part.device).manual_seed(derive_seed(self.init_seed, name))
                whole = torch.randn(parameter.shape, generator=generator, device=part.device, dtype=torch.float32)
                # Most of a vector's columns are padding, and a convolution has no normalisation after it.
                fan_in = {"vector_in.weight": 8, "positions": 4}.get(name, parameter.shape[1:].numel())
                part.copy_(sharding.local_part(whole, parameter) * ((1 + (parameter.ndim == 4)) / fan_in) ** 0.5)

    def stacked_blocks(self) -> nn.ModuleList:
        return self.transformer_blocks

    def open_weights(self, source: str, ema: bool | None) -> Pretrained:
        state, _ = weight_files.read_weights(locate(source))
        return Pretrained({}, {name.removeprefix("net."): tensor for name, tensor in state.items()})

    def write_weights(self, weights: dict[str, Tensor], format: str, place: str) -> None:
        require(format == "nvidia", f"diffusers has no {type(self).__name__}. Leave --format out.")
        weight_files.write_torch({f"net.{name}": tensor for name, tensor in weights.items()}, place)

    def forward(
        self,
        x_BCTHW: Tensor,
        timestep_BT: Tensor,
        text_BLE: Tensor,
        *,
        condition_mask: Tensor,
        padding_mask: Tensor | None = None,
        slots: Sequence[Slot] = (),
    ) -> Tensor:
        """`slots` says what each frame holds. The frames that are not given must share one timestep."""
        self._check_inputs(x_BCTHW, text_BLE, slots)
        frames, given_BT = x_BCTHW.unbind(2), condition_mask
        present = {slot.camera: frame for frame, slot in zip(frames, slots, strict=True) if slot.part == "picture"}
        tokens = self._tokens(frames, slots, present, self.positions.dtype)
        counts = [part.shape[1] for part in tokens]
        require(sum(counts) <= len(self.positions), f"A sample has {sum(counts)} tokens. Raise the net's max_tokens.")
        given_BS = torch.cat([given[:, None].expand(-1, n) for given, n in zip(given_BT.T, counts, strict=True)], 1)
        x = torch.cat(tokens, 1)
        x = (x + self.positions[: sum(counts)] + given_BS[..., None] * self.given_mark).to(x.dtype)

        time, shared = self.time_embed(_TIME_SCALE * timestep_BT.masked_fill(given_BT, -1e4).amax(1, True))
        text, lengths = self.once(Tensor.to, text_BLE, x.dtype), text_lengths(text_BLE)
        # What the robot sees and is told also modulates every block, as in Diffusion Policy's U-Net.
        seen = x[:, : sum(counts[: [slot.part for slot in slots].index("action")])]
        words = self.from_text(text.sum(1) / lengths.clamp(min=1)[:, None].sqrt().to(x.dtype))
        modulator = (time + self.summary(self.per_token(seen).mean(1) + words)[:, None]).to(shared.dtype)
        no_rotation = torch.eye(2, 1, device=x.device).expand(sum(counts), 2, self.head_dim // 2).contiguous()
        x = self.run_blocks(x[:, None], text, lengths, modulator, shared, no_rotation)
        outputs = add_and_modulate(x, *self.norm_out(modulator, shared))[1][:, 0].split(counts, 1)
        return torch.stack(self._frames(outputs, frames, slots, present, time), 2)

    def _tokens(
        self, frames: Sequence[Tensor], slots: Sequence[Slot], present: dict[str, Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        pictures = [frame for frame, slot in zip(frames, slots, strict=True) if slot.part == "picture"]
        features = self.stem(torch.cat(pictures).to(dtype))
        seen, tokens = iter(features.chunk(len(pictures))), []
        for frame, slot in zip(frames, slots, strict=True):
            if slot.numbers:
                rows = F.pad(read_back(frame, slot), (0, self.vector_in.in_features - slot.width))
                tokens.append(self.vector_in(rows.to(dtype)))
            elif slot.part == "future_picture":
                both = torch.cat([frame, present[slot.camera]], 1).to(dtype)
                tokens.append(self.patch_in(F.pixel_unshuffle(both, self.patch_size).flatten(2).mT))
            else:
                tokens.append(next(seen) if slot.part == "picture" else features[: len(frame), :0])
        return tokens

    def _frames(
        self,
        outputs: Sequence[Tensor],
        frames: Sequence[Tensor],
        slots: Sequence[Slot],
        present: dict[str, Tensor],
        time_B1D: Tensor,
    ) -> list[Tensor]:
        # A token is narrower than its patch. So it gives only the change from the present picture, and the noise that
        # must be cancelled reaches the output past the blocks.
        log_gain, kept = self.picture_gains(time_B1D).to(frames[0].dtype).view(-1, 2, 1, 1, 1).unbind(1)
        # DDP and FSDP want a gradient for every weight, also where there are no future pictures.
        zero = 0 * (self.patch_out(self.patch_in(time_B1D.new_zeros(self.patch_in.in_features))).sum() + kept)
        results = []
        for output, frame, slot in zip(outputs, frames, slots, strict=True):
            if slot.numbers:
                results.append(tiled(self.vector_out(output)[..., : slot.width] + zero[:, 0], frame))
            elif slot.part == "future_picture":
                patches = self.patch_out(output).mT.unflatten(2, (frame.shape[2] // self.patch_size, -1))
                future = present[slot.camera] + F.pixel_shuffle(patches, self.patch_size)
                results.append(log_gain.exp() * (future - kept * frame))
            else:
                results.append(torch.zeros_like(frame))
        return results

    def _check_inputs(self, x_BCTHW: Tensor, text_BLE: Tensor, slots: Sequence[Slot]) -> None:
        (_, C, T, H, W), widest = x_BCTHW.shape, max((slot.width for slot in slots), default=0)
        require(len(slots) == T, "PolicyDiT is a network for PolicyModule. For video, use CosmosDiT.")
        needed = {
            "channels": (C, C * self.patch_size**2 == self.patch_out.out_features),
            "text_embed_dim": (text_BLE.shape[-1], text_BLE.shape[-1] == self.text_width),
            "max_vector_width": (widest, widest <= self.vector_in.in_features),
        }
        for name, (value, holds) in needed.items():
            require(holds, f"The network does not fit this data. Set --model.net.{name} {value}.")
        fits = H % self.patch_size == W % self.patch_size == 0 or all(s.part != "future_picture" for s in slots)
        require(
            fits, f"Latents of {H} x {W} are no multiple of the net's patch_size, {self.patch_size}. Change either."
        )
