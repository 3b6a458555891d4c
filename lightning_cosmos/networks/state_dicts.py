"""A state dict as other trainers leave it: under a prefix, inside wrappers, and with PEFT's adapters."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_cosmos.errors import listed, require
from lightning_cosmos.networks.lora import is_adapter, with_adapters_merged

# Of torch.compile, activation checkpointing, FSDP and PEFT, at any depth.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|modules_to_save\.[^.]+)\."
)
_NAMED_ADAPTER = re.compile(r"(\.lora_[AB])\.([^.]+)(\.weight)$")


def unwrapped(state: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The names without wrappers, and with adapters as `LAYER.lora_A.weight`."""
    adapters = sorted({match[2] for name in state if (match := _NAMED_ADAPTER.search(name))})
    remedy = "Merge them with peft's merge_and_unload(), and save the result."
    require(len(adapters) < 2, f"{source} holds several LoRA adapters ({listed(adapters)}). {remedy}")
    require(not any(".lora_magnitude_vector" in name for name in state), f"{source} holds DoRA adapters. {remedy}")
    return {
        _NAMED_ADAPTER.sub(r"\1\3", _WRAPPERS.sub("", name)): value
        for name, value in state.items()
        if ".original_module." not in name  # PEFT keeps the untrained layer beside its `modules_to_save`
    }


def network_prefix(state: Mapping[str, Any], landmarks: tuple[str, ...], ema: bool | None, source: str) -> str:
    """What stands before the network's names, found by `landmarks`, some of those names. By default the EMA's."""
    found = {name.removesuffix(mark) for name in state for mark in landmarks if f".{name}".endswith(f".{mark}")}
    averaged = {prefix for prefix in found if re.search(r"(?<![a-z])ema(?![a-z])", prefix)}
    choices = averaged if ema or (ema is None and averaged) else found - averaged
    wanted = "net_ema." if ema else "net."
    require(choices or ema is None, f"{source} has no `{wanted}` weights. Leave the choice of EMA unset.")
    # NVIDIA's files may hold a teacher too, and a subclass may have a part that is named like the whole.
    choices = choices & {"net.", "net_ema."} or choices
    prefix = min(choices, key=len, default="")
    require(
        all(other.startswith(prefix) for other in choices),
        f"{source} holds several networks, under {listed(sorted(choices))} Save the one that you want on its own.",
    )
    return prefix


def merged(weights: Mapping[str, Tensor], alpha: float | None, source: str) -> dict[str, Tensor]:
    """With any adapters added to their layers. A layer's own `alpha` entry, if it has one, goes before `alpha`."""
    rest, scales = dict(weights), {}
    for layer in dict.fromkeys(name.rpartition(".lora_")[0] for name in weights if is_adapter(name)):
        whole, down, up = (weights.get(f"{layer}.{part}weight") for part in ("", "lora_A.", "lora_B."))
        require(
            all(getattr(part, "ndim", None) == 2 for part in (whole, down, up))
            and (*up.shape, down.shape[1]) == (len(whole), *down.shape[:1], whole.shape[1]),  # type: ignore[union-attr, arg-type]
            f"The LoRA adapter of {layer} in {source} lacks a tensor or does not fit its layer. Check the file.",
        )
        rank, own = len(weights[f"{layer}.lora_A.weight"]), rest.pop(f"{layer}.alpha", alpha)
        require(
            own is not None,
            f"{source} holds LoRA adapters of rank {rank}, and does not record their alpha. Give the lora_alpha that "
            "they trained with in --model.pretrained_lora_alpha (from_pretrained: lora_alpha=), or 0 to drop them.",
        )
        scales[layer] = float(own or 0) / rank
    return with_adapters_merged(rest, scales)
