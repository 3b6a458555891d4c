import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import log, require
from lightning_cosmos.kernels.cross_attention import text_lengths
from lightning_cosmos.kernels.dispatch import ceil_div
from lightning_cosmos.kernels.joint_attention import try_fused
from lightning_cosmos.networks.cosmos3 import files, positions
from lightning_cosmos.networks.cosmos3.folder import write_folder
from lightning_cosmos.networks.cosmos3.layers import (
    Block,
    DomainLinear,
    JointAttention,
    TimeEmbedding,
    block_cost,
    rms_norm,
)
from lightning_cosmos.networks.fast.eligibility import is_stock
from lightning_cosmos.networks.fast.matrices import Shortcuts
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.network import Network, Pretrained, materialise
from lightning_cosmos.networks.predict.new_parts import last_layers
from lightning_cosmos.parallel import sharding
from lightning_cosmos.storage.recipes import class_path, describe
from lightning_cosmos.storage.redaction import redact

_TIMESTEPS = 1000
_MAY_BE_ZERO = ("rope_axes_dim", "unified_3d_mrope_temporal_modality_margin")


class Cosmos3DiT(Network):
    """The generator of Cosmos 3, without its text tower, which is `Cosmos3TextEncoder`. The defaults are Edge's.

    Arguments and weights are named as in diffusers' `Cosmos3OmniTransformer`.

    Args:
        hidden_size: The width.
        intermediate_size: The feed-forward width.
        num_hidden_layers: Transformer blocks.
        num_attention_heads: Heads of the queries.
        num_key_value_heads: Heads of the keys and values; a divisor of those.
        head_dim: An even number.
        hidden_act: `relu2` as in Edge, or the gated `silu` of Nano.
        rms_norm_eps: Of all norms.
        qk_norm_for_text: The text tower normalises its keys itself, as in Nano.
        use_und_k_norm_for_gen: If it does not, the generator does, as in Edge.
        latent_channel: Latent channels.
        latent_patch_size: Latent height and width of a token. Latents are padded to a multiple of it.
        rope_theta: The base of the rotary embedding.
        rope_axes_dim: How many of its waves are for time, height and width.
        base_fps: The frame rate at which latent frames are one position apart.
        enable_fps_modulation: Space them by the clip's own frame rate.
        unified_3d_mrope_reset_spatial_ids: Rows and columns count from 0, and not from the video's start.
        unified_3d_mrope_temporal_modality_margin: Positions between the text's end and the video's start.
        timestep_scale: Multiplies timesteps, which run to 1000.
        action_gen: Have the layers for actions. Without them, an export takes those of the base as they are.
        action_dim: The width that actions are padded to.
        num_embodiment_domains: Kinds of robot, each with its own layers into and out of the network.
        temporal_compression: Frames, and so actions, of one latent frame.
        meta_init: Allocate no weights yet. A `CosmosModule` then makes them on each rank's device, after sharding.
    """

    reads_fps = True
    lora_targets = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")

    def __init__(
        self,
        *,
        hidden_size: int = 2048,
        intermediate_size: int = 9216,
        num_hidden_layers: int = 28,
        num_attention_heads: int = 16,
        num_key_value_heads: int = 8,
        head_dim: int = 128,
        hidden_act: Literal["relu2", "silu"] = "relu2",
        rms_norm_eps: float = 1e-5,
        qk_norm_for_text: bool = False,
        use_und_k_norm_for_gen: bool = True,
        latent_channel: int = 48,
        latent_patch_size: int = 2,
        rope_theta: float = 1e8,
        rope_axes_dim: tuple[int, int, int] = (24, 20, 20),
        base_fps: float = 24,
        enable_fps_modulation: bool = True,
        unified_3d_mrope_reset_spatial_ids: bool = True,
        unified_3d_mrope_temporal_modality_margin: int = 15000,
        timestep_scale: float = 0.001,
        action_gen: bool = False,
        action_dim: int = 64,
        num_embodiment_domains: int = 32,
        temporal_compression: int = 4,
        meta_init: bool = False,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "meta_init", "__class__")}
        super().__init__()
        self.config: dict[str, Any] = arguments | {"rope_axes_dim": tuple(rope_axes_dim)}
        _check_config(self.config)
        device, patch = torch.empty(0).device, latent_channel * latent_patch_size**2
        self.init_seed = int(torch.randint(1 << 62, (), device="cpu"))
        with torch.device("meta"):
            self.proj_in = nn.Linear(patch, hidden_size)
            self.time_embedder = TimeEmbedding(hidden_size)
            self.layers = nn.ModuleList(Block(self.config, index) for index in range(num_hidden_layers))
            self.norm_moe_gen = nn.RMSNorm(hidden_size)
            self.proj_out = nn.Linear(hidden_size, patch)
            self._own_weights = set(self.state_dict())
            if action_gen:
                self.action_proj_in = DomainLinear(action_dim, hidden_size, num_embodiment_domains)
                self.action_proj_out = DomainLinear(hidden_size, action_dim, num_embodiment_domains)
                self.action_modality_embed = nn.Parameter(torch.empty(hidden_size))
        if not meta_init and device.type != "meta":
            self.to_empty(device=device)
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, source: str, *, lora_alpha: float | None = None, **architecture: Any) -> "Cosmos3DiT":
        """Load the generator of a diffusers folder or a Hugging Face id.

        Args:
            source: A path, URL or hub id. Local paths touch no network.
            lora_alpha: That of any PEFT adapters in the files, which are merged into the weights. 0 drops them.
            architecture: Further constructor arguments, such as `action_gen`. With `meta_init` only the sizes are read.
        """
        sizes_only = architecture.pop("meta_init", False)
        net = cls(**files.architecture(files.read_config(str(source))) | architecture, meta_init=True)
        if not sizes_only:
            materialise(net, torch.device("cpu"), reset=False)
            net.load_released(str(source), None, lora_alpha)
        return net

    @property
    def text_width(self) -> int:
        """Of a token's keys and values in all layers."""
        return math.prod(self._text_shape())

    def _text_shape(self) -> tuple[int, ...]:
        return self.config["num_hidden_layers"], 2, self.config["num_key_value_heads"], self.config["head_dim"]

    def reset_parameters(self, names: Collection[str] | None = None) -> None:
        """All, or those named. Each has a seed of its own, so the weights are the same however they are sharded."""
        config = self.config
        fan_ins = {"action_proj_in.fc.weight": config["action_dim"], "action_proj_out.fc.weight": config["hidden_size"]}
        fan_ins["action_modality_embed"] = config["hidden_size"]
        for name, parameter in self.named_parameters():
            if names is not None and name not in names:
                continue
            part = sharding.local(parameter)
            if name.endswith(("bias", "bias.weight", "lora_B.weight")):
                part.zero_()
            elif parameter.ndim < 2 and name not in fan_ins:
                part.fill_(1.0)
            else:
                generator = torch.Generator(part.device).manual_seed(derive_seed(self.init_seed, name))
                whole = torch.randn(parameter.shape, generator=generator, device=part.device, dtype=torch.float32)
                fan_in = fan_ins.get(name) or parameter.shape[1]
                part.copy_(sharding.local_part(whole, parameter).clamp_(-3, 3).mul_(fan_in**-0.5))

    def open_weights(self, source: str, ema: bool | None) -> Pretrained:
        stored = files.read_config(source)
        self.check_base(stored, source)
        weights = files.generator_weights(source, self.config["action_gen"])
        return Pretrained(files.architecture(stored), weights, prediction=stored.get(files.PREDICTION_KEY, "velocity"))

    def check_base(self, stored: Mapping[str, Any], source: str) -> None:
        """Refuse a folder, with this config.json, whose tensors might fit and mean something else."""
        has_actions = self.config["action_gen"] and stored.get("action_gen")
        for name, stated in files.architecture(stored).items():
            require(
                self.config[name] == stated or (name in ("action_dim", "num_embodiment_domains") and not has_actions),
                f"{name} is {self.config[name]} here and {stated} in {redact(source)}. Leave `net` out to use the "
                "source's, or give the model that this network was made for.",
            )

    def added_weights(self) -> list[str]:
        """Those for actions too: early Edge weights lack them, and they train beside LoRA adapters."""
        return [name for name in self.state_dict() if name not in self._own_weights and not is_adapter(name)]

    def init_added_weights(self, names: list[str]) -> None:
        """Start the layers for actions at random, and zero the last layer of each part that a subclass has added."""
        of_actions = {name for name in names if name.startswith(files.OF_THE_ACTIONS)}
        self.reset_parameters(of_actions)
        for layer in last_layers(self, set(names) - of_actions):
            log.info(f"Starting at zero: {layer}")
            for parameter in self.get_submodule(layer).parameters(recurse=False):
                sharding.local(parameter).zero_()

    def write_weights(self, weights: dict[str, Tensor], format: str, place: str) -> None:
        """The generator alone. `cosmos export` puts it into a copy of its base, if it has one."""
        require(format == "diffusers", f"Cosmos 3 has no {format} format. Use --format diffusers.")
        write_folder(weights, self.config, self.prediction, place)

    def recipe(self) -> dict[str, Any]:
        return self.export_recipe() if self._class_path == class_path(Cosmos3DiT) else super().recipe()

    def export_recipe(self) -> dict[str, Any]:
        return {"class_path": class_path(Cosmos3DiT), "init_args": describe(self.config)}

    def stacked_blocks(self) -> nn.ModuleList:
        return self.layers

    def heads_to_split(self) -> int:
        """Another kind of block might mix tokens without knowing that it has only some."""
        are_ours = all(
            sharding.own_class(each) is Block and type(each.self_attn) is JointAttention for each in self.layers
        )
        return self.config["num_key_value_heads"] if are_ours else 0

    def takes_shortcuts(self) -> bool:
        return type(self) is Cosmos3DiT and "forward" not in vars(self) and is_stock(self)

    def taking(self, shortcuts: Shortcuts) -> AbstractContextManager:  # type: ignore[override]
        """Guidance's branches may share a batch, but no work: the first attention has the text already."""
        return nullcontext()

    def forward(
        self,
        x_BCTHW: Tensor,
        timestep: Tensor,
        text_BLE: Tensor,
        *,
        condition_mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        fps: Tensor | None = None,
        actions: Tensor | None = None,
        action_timestep: Tensor | None = None,
        action_mask: Tensor | None = None,
        action_domain: Tensor | None = None,
        state_rows: int = 0,
    ) -> Any:
        """The velocity of the latents or, with `actions`, a pair of theirs and the actions'. It is 0 where given.

        Args:
            x_BCTHW: The latents: clean in the given frames, and noisy in the others.
            timestep: The noise level from 0 to 1, (B,) or (B, T).
            text_BLE: Keys and values for all layers, (B, tokens, `text_width`). Rows of zeros at the end are padding.
            condition_mask: True for the given frames, (B, T).
            padding_mask: Not used.
            fps: Frames a second of each clip, (B,). By default `base_fps`.
            actions: (B, K, `action_dim`): any state rows, then an action for each frame after the first.
            action_timestep: Their noise level, (B,) or (B, K). By default that of the last frame.
            action_mask: True for the given rows, (B, K). By default the state rows.
            action_domain: The number of each sample's kind of robot, (B,).
            state_rows: So many leading rows of `actions` are the robot's state.
        """
        config, (B, C, T, H, W), p = self.config, x_BCTHW.shape, self.config["latent_patch_size"]
        self._check_inputs(x_BCTHW, text_BLE, actions, action_domain)
        grid, timestep = (T, ceil_div(H, p), ceil_div(W, p)), timestep.reshape(B, -1)
        given_BT = None if condition_mask is None else condition_mask.reshape(B, T).bool()
        patches = F.pad(x_BCTHW, (0, -W % p, 0, -H % p)).reshape(B, C, T, grid[1], p, grid[2], p)
        patches = patches.permute(0, 2, 3, 5, 4, 6, 1).reshape(B, T, -1, p * p * C)
        x = self.proj_in(patches.to(self.proj_in.weight.dtype))
        x = (x + self._time(timestep, given_BT).to(x.dtype)[:, :, None]).flatten(1, 2)

        text, lengths, text_rope = self.once(self._text, text_BLE, x.dtype)
        fps = lengths.new_full((B,), config["base_fps"], dtype=torch.float32) if fps is None else fps.expand(B)
        places, video_tokens = positions.video_positions(grid, lengths, fps, config), x.shape[1]
        if actions is not None:
            K = actions.shape[1]
            given_BK = torch.arange(K, device=x.device)[None] < state_rows if action_mask is None else action_mask
            level = timestep[:, -1:] if action_timestep is None else action_timestep.reshape(B, -1)
            rows = self.action_proj_in(actions, action_domain) + self.action_modality_embed
            x = torch.cat([x, (rows + self._time(level, given_BK.bool())).to(x.dtype)], dim=1)
            places = torch.cat([places, positions.action_positions(K, state_rows, lengths, fps, config)], dim=1)

        try_fused(x, config["head_dim"])
        split = self.split_tokens(1, x.shape[1])
        rope = positions.rope_table(split.share(places, 1).flatten(0, 1), config).unflatten(0, (B, -1))
        x = self.run_blocks(split.share(x, 1).unsqueeze(1), text, lengths, rope, text_rope, split=split).squeeze(1)
        x = split.whole(rms_norm(x, self.norm_moe_gen.weight, config["rms_norm_eps"]), 1)
        video = self.proj_out(x[:, :video_tokens]).reshape(B, *grid, p, p, C).permute(0, 6, 1, 2, 4, 3, 5)
        video = video.reshape(B, C, T, grid[1] * p, grid[2] * p)[..., :H, :W]
        video = video if given_BT is None else video.masked_fill(given_BT[:, None, :, None, None], 0)
        if actions is None:
            return video
        velocity = self.action_proj_out(x[:, video_tokens:], action_domain)
        return video, velocity.masked_fill(given_BK.bool()[..., None], 0)

    def _time(self, timestep_BT: Tensor, given_BT: Tensor | None) -> Tensor:
        """Having no time embedding is all that marks a token as given."""
        embedding = self.time_embedder(timestep_BT * (_TIMESTEPS * self.config["timestep_scale"]))
        return embedding if given_BT is None else embedding * ~given_BT[..., None]

    def _text(self, text_BLE: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        rope = positions.text_rope(text_BLE.shape[1], self.config, text_BLE.device)
        return text_BLE.to(dtype).unflatten(2, self._text_shape()), text_lengths(text_BLE.detach()), rope

    def _check_inputs(self, x_BCTHW: Tensor, text_BLE: Tensor, actions: Tensor | None, domain: Tensor | None) -> None:
        config, C = self.config, x_BCTHW.shape[1]
        require(
            config["latent_channel"] == C,
            f"The latents have {C} channels, and the network's latent_channel is {config['latent_channel']}. Use the "
            f"tokenizer that it was made for, such as Wan22Tokenizer, or for a new one set latent_channel {C}.",
        )
        require(
            text_BLE.shape[-1] == self.text_width,
            f"The text embeddings are {text_BLE.shape[-1]} wide, and the network takes {self.text_width}: keys and "
            "values for each layer. Use its own Cosmos3TextEncoder, or for a new one HashTextEncoder with that dim.",
        )
        if actions is not None:
            require(config["action_gen"], "This Cosmos3DiT has no layers for actions. Make it with action_gen true.")
            require(domain is not None, "Cosmos3DiT needs the action_domain of each sample with its actions.")
            width = config["action_dim"]
            require(actions.shape[2:] == (width,), f"actions is {tuple(actions.shape)}; pad it to (B, K, {width}).")

    def tokens(self, latent_size: tuple[int, ...]) -> int:
        frames, *sides = latent_size
        return frames * math.prod(ceil_div(side, self.config["latent_patch_size"]) for side in sides)

    def training_flops(self, latent_size: tuple[int, ...], text_tokens: int) -> float:
        """Matrix and attention FLOPs of one sample's forward and backward pass in the blocks, without recomputation."""
        cost = block_cost(self.config, self.tokens(latent_size), text_tokens)
        passes = 3 if self.proj_out.weight.requires_grad else 2  # frozen weights get no gradient
        return len(self.layers) * (passes * cost.matrix_flops + 3 * cost.attention_flops)


def _check_config(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if name not in _MAY_BE_ZERO and not isinstance(value, bool | str):
            require(value > 0, f"Cosmos3DiT: {name} must be positive.")
    require(config["hidden_act"] in ("relu2", "silu"), "Cosmos3DiT: hidden_act must be relu2 or silu.")
    require(config["head_dim"] % 2 == 0, "Cosmos3DiT: head_dim must be even.")
    axes = config["rope_axes_dim"]
    require(len(axes) == 3 and min(axes) >= 0, "Cosmos3DiT: rope_axes_dim must be three numbers, none negative.")
    require(
        config["num_attention_heads"] % config["num_key_value_heads"] == 0,
        "Cosmos3DiT: num_key_value_heads must divide num_attention_heads.",
    )
