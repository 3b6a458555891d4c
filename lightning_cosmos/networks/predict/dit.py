import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import InputError, listed, log, require
from lightning_cosmos.kernels.cross_attention import text_lengths
from lightning_cosmos.kernels.modulation import add_and_modulate
from lightning_cosmos.networks.fast.eligibility import is_stock
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.network import Network, Pretrained, materialise
from lightning_cosmos.networks.predict import actions as action_layers
from lightning_cosmos.networks.predict.actions import ActionForm, is_action_weight
from lightning_cosmos.networks.predict.files import export_notes, open_pretrained, write_diffusers, write_native
from lightning_cosmos.networks.predict.layers import AdaLN, Block, SelfAttention, TimeEmbedding, block_cost, rope_table
from lightning_cosmos.networks.predict.layouts import same_setting
from lightning_cosmos.networks.predict.new_parts import INPUT_WEIGHT, last_layers, widen
from lightning_cosmos.parallel import sharding
from lightning_cosmos.storage.recipes import class_path, describe
from lightning_cosmos.storage.redaction import redact

_BASE_FPS = 24


class CosmosDiT(Network):
    """The diffusion transformer of Cosmos Predict2 and Predict2.5. The defaults are Predict2-2B Video2World.

    A subclass may add layers, or input channels right after the latents', and still start from released weights.

    Args:
        in_channels: Latent channels, plus one if the model takes a mask of given frames.
        out_channels: Latent channels.
        num_attention_heads: The width is this times `attention_head_dim`.
        attention_head_dim: An even number, 12 or more.
        num_layers: Transformer blocks.
        mlp_ratio: The feed-forward width, as a multiple of the width.
        text_embed_dim: Width of the text that cross-attention reads.
        adaln_lora_dim: Rank of the per-layer modulation.
        max_size: The largest latent (frames, height, width).
        patch_size: Latent (frames, height, width) of a token; frames must be 1.
        rope_scale: Stretches the rotary embedding in time, height and width.
        concat_padding_mask: Take one more input channel that marks padded pixels.
        crossattn_proj_in_channels: If set, text of this width is first projected to `text_embed_dim` (Predict2.5).
        meta_init: Allocate no weights yet. A `CosmosModule` then makes them on each rank's device, after sharding.
        action_inputs: Add layers that take so many numbers of a robot's actions. An `ActionModule` sets it.
        action_form: Whether those are each latent `frame`'s, as by default, or the whole `chunk`.
    """

    text_is_projected = False  # then it also takes text that has been through `crossattn_proj`
    release: str | None = None  # the released model that it comes from, for an export to record
    _rope_is_chosen = True  # by the user, and not by `from_pretrained`
    _rope_unknown_in: str | None = None  # the source that does not tell it, until something else does

    def __init__(
        self,
        *,
        in_channels: int = 17,
        out_channels: int = 16,
        num_attention_heads: int = 16,
        attention_head_dim: int = 128,
        num_layers: int = 28,
        mlp_ratio: float = 4.0,
        text_embed_dim: int = 1024,
        adaln_lora_dim: int = 256,
        max_size: tuple[int, int, int] = (128, 240, 240),
        patch_size: tuple[int, int, int] = (1, 2, 2),
        rope_scale: tuple[float, float, float] = (1.0, 3.0, 3.0),
        concat_padding_mask: bool = True,
        crossattn_proj_in_channels: int | None = None,
        meta_init: bool = False,
        action_inputs: int | None = None,
        action_form: ActionForm | None = None,
    ) -> None:
        others = ("self", "others", "meta_init", "__class__", *action_layers.SETTINGS)
        arguments = {name: value for name, value in locals().items() if name not in others}
        super().__init__()
        self.config: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
        for name, value in self.config.items():
            if value is not None and not isinstance(value, bool):
                require(min(value if isinstance(value, tuple) else [value]) > 0, f"CosmosDiT: {name} must be positive.")
        require(attention_head_dim >= 12 and attention_head_dim % 2 == 0, "attention_head_dim must be even and >= 12.")
        require(patch_size[0] == 1, "CosmosDiT: patch_size must start with 1, as each frame has its own noise level.")
        width, patch = num_attention_heads * attention_head_dim, math.prod(patch_size)
        device = torch.empty(0).device
        self.init_seed = int(torch.randint(1 << 62, (), device="cpu"))
        with torch.device("meta"):
            inputs = (in_channels + concat_padding_mask) * patch
            self.patch_embed = nn.ModuleDict({"proj": nn.Linear(inputs, width, bias=False)})
            self.time_embed = TimeEmbedding(width)
            self.transformer_blocks = nn.ModuleList(
                Block(num_attention_heads, attention_head_dim, text_embed_dim, mlp_ratio, adaln_lora_dim)
                for _ in range(num_layers)
            )
            self.norm_out = AdaLN(width, adaln_lora_dim, parts=2)
            self.proj_out = nn.Linear(width, patch * out_channels, bias=False)
            self.crossattn_proj = None
            if crossattn_proj_in_channels:
                self.crossattn_proj = nn.Sequential(nn.Linear(crossattn_proj_in_channels, text_embed_dim), nn.GELU())
        self._own_weights = set(self.state_dict())
        if action_inputs is not None:
            self._add_action_layers(action_inputs, action_form or "frame")
        if not meta_init and device.type != "meta":
            self.to_empty(device=device)
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, source: str, *, ema: bool | None = None, lora_alpha: float | None = None, **architecture: Any
    ) -> "CosmosDiT":
        """Load a diffusers folder, a Hugging Face id, or NVIDIA's `.pt`.

        Args:
            source: A path, URL or hub id. Local paths touch no network.
            ema: In a `.pt`, take `net_ema.` (True) or `net.` (False). By default the EMA, if it is there.
            lora_alpha: That of any PEFT adapters in the file, which are merged into the weights. 0 drops them.
            architecture: Constructor arguments that a `.pt` does not record, such as `rope_scale`. With `meta_init`
                only the sizes are read.
        """
        sizes_only = architecture.pop("meta_init", False)
        settings = open_pretrained(source, ema, architecture, sizes_only=True).architecture | architecture
        net = cls(**settings, meta_init=True)
        net._rope_is_chosen = "rope_scale" in architecture
        net._rope_unknown_in = None if "rope_scale" in settings else redact(str(source))
        if not sizes_only:
            net.check_settings()
            materialise(net, torch.device("cpu"), reset=False)
            net.load_released(str(source), ema, lora_alpha)
        return net

    def take_actions(self, numbers: int, frames: int, form: ActionForm | None = None) -> None:
        """Have layers for a chunk of so many numbers, which leads to so many latent frames. New ones add 0."""
        form = form or self.config.get("action_form", "frame")
        inputs, device = numbers // frames if form == "frame" else numbers, self.proj_out.weight.device
        if [inputs, form] == [self.config.get(name) for name in action_layers.SETTINGS]:
            return
        if "action_inputs" in self.config and device.type != "meta":
            log.warning(f"the network's action layers do not take {inputs} numbers a {form}, so they start afresh.")
        self._add_action_layers(inputs, form)
        self.made_with |= {"action_inputs": inputs, "action_form": form}
        if device.type != "meta":
            for name in action_layers.LAYERS:
                self.get_submodule(name).to_empty(device=device).to(self.proj_out.weight.dtype)
            self._reset(list(filter(is_action_weight, self.state_dict())))

    def _add_action_layers(self, inputs: int, form: str) -> None:
        require(
            inputs > 0 and form in ("frame", "chunk"), "action_inputs must be positive, action_form frame or chunk."
        )
        self.config |= {"action_inputs": inputs, "action_form": form}
        for name, layer in action_layers.embedders(inputs, self.proj_out.in_features).items():
            self.add_module(name, layer)

    def reset_parameters(self) -> None:
        self._reset([name for name, _ in self.named_parameters()])

    def _reset(self, names: Collection[str]) -> None:
        """Each tensor has a seed of its own, so that the weights are the same however they are sharded."""
        for name in names:
            part = sharding.local(parameter := self.get_parameter(name))
            is_last = name.endswith(("linear_2.weight", "lora_B.weight", "bias")) and "t_embedder" not in name
            if is_last or (is_action_weight(name) and name.endswith("fc2.weight")):
                part.zero_()
            elif parameter.ndim < 2:
                part.fill_(1.0)
            else:
                generator = torch.Generator(part.device).manual_seed(derive_seed(self.init_seed, name))
                whole = torch.randn(parameter.shape, generator=generator, device=part.device, dtype=torch.float32)
                part.copy_(sharding.local_part(whole, parameter).clamp_(-3, 3).mul_(parameter.shape[1] ** -0.5))

    def open_weights(self, source: str, ema: bool | None) -> Pretrained:
        base, patch = open_pretrained(source, ema, self.config), math.prod(self.config["patch_size"])
        own, theirs = self.config["rope_scale"], base.architecture.get("rope_scale")
        if theirs and not same_setting(own, theirs):
            log.warning(f"rope_scale is {own} here, and {tuple(theirs)} in {base.release or redact(source)}.")
        fitting = action_layers.without_misfits(base.weights, base.architecture, self.config, redact(source))
        base = base._replace(weights=fitting)
        return widen(base, self.get_parameter(INPUT_WEIGHT).shape[1], after=self.config["out_channels"] * patch)

    def set_rope_scale(self, rope_scale: Sequence[float]) -> None:
        require(len(rope_scale) == 3 and min(rope_scale) > 0, "rope_scale must be three positive numbers.")
        self.config["rope_scale"], self._rope_is_chosen, self._rope_unknown_in = tuple(rope_scale), True, None
        self.made_with["rope_scale"] = list(rope_scale)

    def follow(self, trained: Mapping[str, Any]) -> None:
        if (stored := trained.get("rope_scale")) is None:
            return
        own, kept = self.config["rope_scale"], not self._rope_is_chosen
        if not same_setting(own, stored) and not self._rope_unknown_in:
            outcome = f"which it keeps, though its base has {own}" if kept else f"and it is now {own}"
            log.warning(f"this checkpoint was trained with rope_scale {tuple(stored)}, {outcome}.")
        if kept:
            self.set_rope_scale(stored)

    def check_settings(self) -> None:
        if self._rope_unknown_in:
            raise InputError(
                f"{self._rope_unknown_in} does not record rope_scale, and has the shapes of no released model. Give "
                "the one that it trained with: --model.pretrained_rope_scale [T,H,W] (from_pretrained: rope_scale=)."
            )

    def write_weights(self, weights: dict[str, Tensor], format: str, place: str) -> None:
        write = write_diffusers if format == "diffusers" else write_native
        write(weights, self.config, place, export_notes(self.release, self.prediction))

    def recipe(self) -> dict[str, Any]:
        return self.export_recipe() if self._class_path == class_path(CosmosDiT) else super().recipe()

    def export_recipe(self) -> dict[str, Any]:
        return {"class_path": class_path(CosmosDiT), "init_args": describe(self.config)}

    def added_weights(self) -> list[str]:
        return [name for name in self.state_dict() if name not in self._own_weights and not is_adapter(name)]

    def init_added_weights(self, names: list[str]) -> None:
        """Zero the last layer of each new part, which suits a part whose output is added. Override it for others."""
        if of_actions := list(filter(is_action_weight, names)):
            is_whole = len(of_actions) == sum(map(is_action_weight, self.state_dict()))
            require(is_whole, f"The weights have action layers, but lack {listed(of_actions)}. Check the files.")
            self._reset(of_actions)
        layers = last_layers(self, set(names) - set(of_actions))
        for layer in (layers := layers + [f"{name}.fc2" for name in action_layers.LAYERS if of_actions]):
            for parameter in self.get_submodule(layer).parameters(recurse=False):
                sharding.local(parameter).zero_()
        log.info(f"Starting at zero: {listed(layers) or 'nothing more than the class itself has zeroed'}")

    def stacked_blocks(self) -> nn.ModuleList:
        return self.transformer_blocks

    def heads_to_split(self) -> int:
        """Another kind of block might mix tokens without knowing that it has only some."""
        blocks: Any = self.transformer_blocks
        are_ours = all(sharding.own_class(each) is Block and type(each.attn1) is SelfAttention for each in blocks)
        return self.config["num_attention_heads"] if are_ours else 0

    def size_limits(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.config["patch_size"], self.config["max_size"]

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
    ) -> Tensor:
        """`timestep` is (B,) or (B, T), `condition_mask` (B, T), and `padding_mask` (B, 1, H, W) at any resolution.

        `fps` (B,) stretches time by 24 / fps, as diffusers' Video2World pipeline does. The released recipes give none.
        `actions` (B, steps, width) are for a network with `action_inputs`.
        """
        (B, _, T, H, W), (_, p_h, p_w) = x_BCTHW.shape, self.config["patch_size"]
        self._check_inputs(x_BCTHW, text_BLE)
        blank = x_BCTHW.new_zeros(()).expand(B, 1, T, H, W)
        channels = [x_BCTHW]
        if x_BCTHW.shape[1] < self.config["in_channels"]:
            channels.append(blank if condition_mask is None else blank + condition_mask.reshape(B, 1, T, 1, 1))
        if self.config["concat_padding_mask"]:
            resized = 0 if padding_mask is None else F.interpolate(padding_mask.to(blank.dtype), (H, W)).unsqueeze(2)
            channels.append(blank + resized)
        rows, columns = H // p_h, W // p_w
        patches = torch.cat(channels, dim=1).reshape(B, -1, T, rows, p_h, columns, p_w).permute(0, 2, 3, 5, 1, 4, 6)
        embed, split = self.patch_embed["proj"], self.split_tokens(T, rows * columns)
        x = embed(split.share(patches.reshape(B, T, rows * columns, -1), 2).to(self.proj_out.weight.dtype))

        given_BT = blank[:, 0, :, 0, 0] if condition_mask is None else condition_mask.reshape(B, T)
        time, shared = self.time_embed(timestep.reshape(B, -1).expand(B, T), *self._embedded(actions, given_BT))
        head_dim, time_step = self.config["attention_head_dim"], 1 if fps is None or T == 1 else _time_step(fps)
        rope = rope_table((T, rows, columns), head_dim, self.config["rope_scale"], x.device, time_step)
        rope = split.share(rope.unflatten(0, (T, -1)), 1).flatten(0, 1)
        final_modulation = self.norm_out(time, shared)
        x = self.run_blocks(x, *self.once(self._text, text_BLE, x.dtype), time, shared, rope, split=split)
        x = split.whole(self.proj_out(add_and_modulate(x, *final_modulation)[1]), 2)
        return x.reshape(B, T, rows, columns, p_h, p_w, -1).permute(0, 6, 1, 2, 4, 3, 5).reshape(B, -1, T, H, W)

    def _embedded(self, actions: Tensor | None, given_BT: Tensor) -> list[Tensor]:
        if (form := self.config.get("action_form")) is None:
            require(actions is None, "This network has no action layers. Give it `action_inputs`.")
            return []
        require(actions is not None, "This network follows a robot's actions, and got none. Use it in an ActionModule.")
        return [self.get_submodule(name)(actions, form, given_BT) for name in action_layers.LAYERS]

    def _text(self, text_BLE: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        text = text_BLE.to(dtype)
        if self.crossattn_proj is not None and text.shape[-1] == self.config["crossattn_proj_in_channels"]:
            text = self.crossattn_proj(text)
        return text, text_lengths(text)

    def takes_shortcuts(self) -> bool:
        return type(self) is CosmosDiT and "forward" not in vars(self) and is_stock(self)

    def _check_inputs(self, x_BCTHW: Tensor, text_BLE: Tensor) -> None:
        self.check_settings()
        config, (_, C, *size) = self.config, x_BCTHW.shape
        text_width = config["crossattn_proj_in_channels"] or config["text_embed_dim"]
        require(
            config["in_channels"] in (C, C + 1),
            f"The latents have {C} channels, and the network's in_channels is {config['in_channels']}. Use the "
            f"tokenizer that it was made for, or for a new one set in_channels {C + 1} and out_channels {C}.",
        )
        require(
            text_BLE.shape[-1] == text_width
            or (self.text_is_projected and text_BLE.shape[-1] == config["text_embed_dim"]),
            f"The text embeddings are {text_BLE.shape[-1]} wide, and the network takes {text_width}. Use the text "
            "encoder or the embeddings that it was made for, or for a new one set text_embed_dim.",
        )
        require(
            all(n % p == 0 and n <= m for n, p, m in zip(size, config["patch_size"], config["max_size"], strict=True)),
            f"Latents of {tuple(size)} must be multiples of {config['patch_size']}, and at most {config['max_size']}.",
        )

    def tokens(self, latent_size: tuple[int, ...]) -> int:
        return math.prod(latent_size) // math.prod(self.config["patch_size"])

    def training_flops(self, latent_size: tuple[int, ...], text_tokens: int) -> float:
        """Matrix and attention FLOPs of one sample's forward and backward pass in the blocks, without recomputation."""
        config, width = self.config, self.config["num_attention_heads"] * self.config["attention_head_dim"]
        cost = block_cost(width, config["text_embed_dim"], config["mlp_ratio"], self.tokens(latent_size), text_tokens)
        passes = 3 if self.proj_out.weight.requires_grad else 2  # frozen weights get no gradient
        return config["num_layers"] * (passes * cost.matrix_flops + 3 * cost.attention_flops)


def _time_step(fps_B: Tensor) -> float:
    rates = fps_B.unique().tolist()
    require(len(rates) == 1 and rates[0] > 0, f"A batch needs one fps above 0, not {rates}. In training set data.fps.")
    return _BASE_FPS / rates[0]
