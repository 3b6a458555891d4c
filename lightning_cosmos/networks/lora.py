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
        targets: Endings of the names of the layers to adapt, in every block.
    """

    rank: int = 32
    alpha: float | None = None
    targets: list[str] = field(default_factory=lambda: list(TARGETS))

    def __post_init__(self) -> None:
        require(self.rank >= 1, f"LoRA: rank is {self.rank}; use 1 or more.")
        require(self.targets, f"LoRA: targets is empty; choose from {', '.join(TARGETS)}.")

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank

    def attach(self, net: nn.Module, also_train: Collection[str] = ()) -> None:
        layers = {f".{name}": layer for name, layer in net.named_modules() if isinstance(layer, Projection)}
        choices = listed(dict.fromkeys(re.sub(r"^.*?\.\d+\.|^\.", "", name) for name in layers), 10)
        for target in self.targets:
            found = any(name.endswith(f".{target}") for name in layers)
            require(found, f"LoRA: no layer is called {target}; choose from {choices or 'the Projection layers'}.")
        require(all(layer.lora_A is None for layer in layers.values()), "This network has adapters already.")
        for name, parameter in net.named_parameters():
            parameter.requires_grad &= name in also_train
        for name, layer in layers.items():
            if name.endswith(tuple(f".{target}" for target in self.targets)):
                like = {"bias": False, "device": layer.weight.device, "dtype": layer.weight.dtype}
                layer.lora_A = nn.Linear(layer.in_features, self.rank, **like)  # type: ignore[arg-type]
                layer.lora_B = nn.Linear(self.rank, layer.out_features, **like)  # type: ignore[arg-type]
                nn.init.zeros_(layer.lora_B.weight)
                layer.lora_scale = self.scale

    def merge(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict without adapters that computes the same."""
        layers = [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]
        return with_adapters_merged(weights, dict.fromkeys(layers, self.scale))


def with_adapters_merged(weights: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[str, Tensor]:
    """`scales` has one for each adapted layer. In float64, so that the result's fingerprint is every machine's."""
    merged = {name: tensor for name, tensor in weights.items() if not is_adapter(name)}
    for layer, scale in scales.items():
        whole, down, up = (weights[f"{layer}.{part}weight"].double() for part in ("", "lora_A.", "lora_B."))
        merged[f"{layer}.weight"] = whole.addmm(up, down, alpha=scale).float()
    return merged


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))
