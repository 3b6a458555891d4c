"""Which released model a source holds."""

from torch import nn

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.cosmos3.dit import Cosmos3DiT
from lightning_cosmos.networks.cosmos3.files import holds_cosmos3
from lightning_cosmos.networks.predict.dit import CosmosDiT
from lightning_cosmos.networks.predict.files import (
    open_pretrained,
    read_text_adapter,
    recorded_release,
    text_adapter_entries,
)
from lightning_cosmos.networks.predict.releases import ANIMA, RELEASES, Release, Size, identify, nearest
from lightning_cosmos.networks.weight_files import DIFFUSERS_STEM

__all__ = [
    "ANIMA",
    "Release",
    "Size",
    "by_shapes",
    "has_text_adapter",
    "is_released_file",
    "named_release",
    "network_of",
    "recognise",
    "recorded_release",
    "text_adapter_entries",
    "usual_size",
]


_EDGE_SIZE, _NANO_SIZE = Size(121, 480, 832, 24.0), Size(189, 720, 1280, 24.0)


def network_of(source: str, ema: bool | None = None) -> CosmosDiT | Cosmos3DiT:
    """Of the class and sizes that the source holds, with no weights yet."""
    if holds_cosmos3(source):
        return Cosmos3DiT.from_pretrained(source, meta_init=True)
    return CosmosDiT.from_pretrained(source, ema=ema, meta_init=True)


def usual_size(net: nn.Module) -> Size | None:
    """Of a network whose class is enough to tell it."""
    if not isinstance(net, Cosmos3DiT):
        return None
    return _EDGE_SIZE if net.config["hidden_act"] == "relu2" else _NANO_SIZE


def named_release(name: str) -> Release:
    for release in RELEASES:
        if release.name.lower() == name.lower().removeprefix("nvidia/cosmos-"):
            return release
    raise InputError(f"No released model is called {name}. Use one of {', '.join(each.name for each in RELEASES)}.")


def by_shapes(net: nn.Module, source: str = "") -> Release | None:
    """From the network's sizes and the source's name alone, which cannot tell Anima."""
    if not isinstance(net, CosmosDiT) or net.config["out_channels"] != 16:
        return None
    # A subclass may have more input channels than its base.
    return nearest({**net.config, "in_channels": min(net.config["in_channels"], 17)}, source)


def recognise(net: nn.Module, source: str) -> Release | None:
    """`net` has the sizes of the network in `source`."""
    release = by_shapes(net, source)
    if release is None or release.family == "Video2World":
        return release
    name = recorded_release(source)
    if recorded := next(
        (each for each in RELEASES if (each.name, each.network_family) == (name, release.family)), None
    ):
        return recorded
    return ANIMA if release.family == "Text2Image" and has_text_adapter(source) else release


def is_released_file(net: nn.Module, source: str, ema: bool | None) -> bool:
    """Whether it is a single file with a release's very shapes. Our own exports may have been trained otherwise."""
    if not isinstance(net, CosmosDiT) or identify(net.config) is None:
        return False
    return open_pretrained(source, ema, sizes_only=True).release is not None


def has_text_adapter(source: str) -> bool:
    """It is all that tells Anima's released files from those of Text2Image."""
    root = sources.locate(source, "transformer", "text_conditioner")
    if root.is_dir() or root.name.startswith(DIFFUSERS_STEM):
        return (root / "text_conditioner").is_dir()
    return bool(read_text_adapter(root, source))
