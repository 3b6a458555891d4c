from typing import NamedTuple

import torch

from lightning_cosmos.errors import InputError, log

GIB = 2**30
_OUTSIDE_TORCH = 2.5 * GIB  # the driver, libraries and NCCL


class Card(NamedTuple):
    """A GPU, by its maker's figures."""

    name: str
    gib: float
    tflops: float  # dense bf16
    link_gbs: float  # each way, to the other GPUs of its machine

    @property
    def usable(self) -> float:
        return self.gib * GIB - _OUTSIDE_TORCH


CARDS = (
    Card("H100", 79.2, 989, 450),
    Card("H200", 139.8, 989, 450),
    Card("B200", 178.4, 2250, 900),
    Card("A100", 79.2, 312, 300),
    Card("A100-40GB", 39.4, 312, 300),
    Card("L40S", 44.4, 362, 32),
    Card("RTX-5090", 31.4, 209, 64),
    Card("RTX-4090", 23.6, 165, 32),
    Card("RTX-3090", 23.6, 71, 32),
)


def chosen_card(name: str | None) -> Card:
    """By a name or a size in GB. By default this machine's GPU, or else an H100."""
    if name is None:
        return _present_card() if torch.cuda.is_available() else CARDS[0]
    for card in CARDS:
        if _bare(name) in (_bare(card.name), _bare(card.name).removeprefix("rtx")):
            return card
    if (size := _bare(name).removesuffix("gb")).isdecimal() and 4 <= int(size) <= 4096:
        return Card(f"{int(size)} GB card", 0.99 * int(size), 0, CARDS[0].link_gbs)
    raise InputError(f"--gpu is {name}. Give its memory, such as 48GB, or one of {', '.join(c.name for c in CARDS)}.")


def _present_card() -> Card:
    found = torch.cuda.get_device_properties(0)
    known = next((card for card in CARDS if _bare(card.name) in _bare(found.name)), None)
    if known is None:
        log.info(f"The speed of the {found.name} is not known. --gpu names another card.")
    return (known or Card("", 0, 0, CARDS[0].link_gbs))._replace(name=found.name, gib=found.total_memory / GIB)


def _bare(name: str) -> str:
    return name.lower().replace("-", "").replace(" ", "")
