from torch import nn

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import CosmosDiT, Tokenizer


def check_size(size: tuple[int, int, int], tokenizer: Tokenizer, net: nn.Module) -> None:
    """Refuse (frames, height, width) in pixels that the two cannot take, naming the nearest values that they can."""
    config = net.config if isinstance(net, CosmosDiT) else {"patch_size": (1, 1, 1), "max_size": (1 << 20,) * 3}
    frames, *extents = config["max_size"]
    valid = [range(1, 2 + (frames - 1) * tokenizer.temporal, tokenizer.temporal)]
    for patch, extent in zip(config["patch_size"][1:], extents, strict=True):
        valid.append(range(patch * tokenizer.spatial, extent * tokenizer.spatial + 1, patch * tokenizer.spatial))
    faults = []
    for name, value, choices in zip(("num_frames", "height", "width"), size, valid, strict=True):
        if value not in choices:
            below = (value - choices.start) // choices.step
            nearest = sorted({choices[min(max(index, 0), len(choices) - 1)] for index in (below, below + 1)})
            faults.append(f"{name} {value} (nearest: {' or '.join(map(str, nearest))})")
    if faults:
        raise InputError(f"This model cannot take {', '.join(faults)}.")
