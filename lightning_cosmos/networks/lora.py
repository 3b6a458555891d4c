"""Low-rank adapters (Hu et al. 2021), with the parameter names that diffusers and peft use."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from lightning_cosmos.errors import listed, require
from lightning_cosmos.networks.projection import Projection

TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")


@dataclass(kw_only=True)
class LoRA:
    """Train small adapters and freeze all else.

    Args:
        rank: The adapters' inner width.
        alpha: Their output is scaled by alpha / rank. By default equal to the rank.
        targets: Endings of the names of the layers to adapt, in every block. With Cosmos 3 the default stands for
            its attention layers.
        also_train: Layers or blocks to train in full instead, by a part of their name, such as `proj_out`.
    """

    rank: int = 32
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: list(TARGETS))
    also_train: list[str] | None = None

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"LoRA: rank is {self.rank}; use 1 or more.")
        require(self.targets, f"LoRA: targets is empty; choose from {', '.join(TARGETS)}.")
        self.also_train = [self.also_train] if isinstance(self.also_train, str) else self.also_train

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank

    def attach(self, net: nn.Module, also_train: Collection[str] = ()) -> None:
        layers = {f".{name}": layer for name, layer in net.named_modules() if isinstance(layer, Projection)}
        choices = _kinds(layers, 10)
        targets = getattr(net, "lora_targets", TARGETS) if tuple(self.targets) == TARGETS else self.targets
        for target in targets:
            found = any(name.endswith(f".{target}") for name in layers)
            require(found, f"LoRA: no layer is called {target}; choose from {choices or 'the Projection layers'}.")
        require(all(layer.lora_A is None for layer in layers.values()), "This network has adapters already.")
        in_full = self._in_full([name for name, _ in net.named_parameters()])
        for name, parameter in net.named_parameters():
            parameter.requires_grad = name in in_full or (parameter.requires_grad and name in also_train)
        for name, layer in layers.items():
            if name.endswith(tuple(f".{target}" for target in targets)) and f"{name[1:]}.weight" not in in_full:
                like = {"bias": False, "device": layer.weight.device, "dtype": layer.weight.dtype}
                layer.lora_A = nn.Linear(layer.in_features, self.rank, **like)  # type: ignore[arg-type]
                layer.lora_B = nn.Linear(self.rank, layer.out_features, **like)  # type: ignore[arg-type]
                nn.init.zeros_(layer.lora_B.weight)
                layer.lora_scale = self.scale

    def _in_full(self, names: list[str]) -> set[str]:
        chosen = {part: {name for name in names if f".{part}." in f".{name}."} for part in self.also_train or ()}
        for part, found in chosen.items():
            choices = _kinds([f".{name.rpartition('.')[0]}" for name in names], 40)
            require(found, f"LoRA: also_train has {part}, and no layer is called so; choose from {choices}.")
        return set().union(*chosen.values())

    def merge(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict without adapters that computes the same."""
        layers = [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]
        return with_adapters_merged(weights, dict.fromkeys(layers, self.scale))


def _kinds(layers: Collection[str], most: int) -> str:
    """Their names without those of their blocks."""
    return listed(dict.fromkeys(re.sub(r"^.*?\.\d+\.|^\.", "", name) for name in layers), most)


def with_adapters_merged(weights: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[str, Tensor]:
    """`scales` has one for each adapted layer. In float64, so that the result's fingerprint is every machine's."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for layer, scale in scales.items():
        whole, down, up = (weights[f"{layer}.{part}weight"].double() for part in ("", "lora_A.", "lora_B."))
        merged[f"{layer}.weight"] = whole.addmm(up, down, alpha=scale).float()
    return merged


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def holds_only_adapters(keys: Collection[str]) -> bool:
    """Whether a file with these keys is a LoRA file, in any format, and no model."""
    return all(".lora_" in key or key.endswith((".alpha", ".diff", ".diff_b")) for key in keys)
