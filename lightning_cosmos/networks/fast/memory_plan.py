"""`activation_checkpointing: auto`: each block recomputes only what the card has no room to keep."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_cosmos import internals
from lightning_cosmos.errors import log
from lightning_cosmos.parallel.context import splitting_group

Mode = bool | Literal["selective"]

_BY_MEMORY: tuple[Mode, ...] = (True, "selective", False)
USABLE_SHARE = 0.9  # of the card; the allocator's fragments take the rest
_SELECTIVE_INPUTS = 2.25  # the input, self-attention's output, and its statistics
_WORKSPACE = 1.75  # the activations of the block whose backward pass is running, and their gradients


def room(device: torch.device) -> float | None:
    """The bytes that this process can still fill on a GPU. None for other devices, which are taken to have enough."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (counts[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated"))
    return USABLE_SHARE * min(free + reserved, total * torch.cuda.get_per_process_memory_fraction(device)) - allocated


class MemoryPlan:
    """Decides block by block, from the memory that is free just then. So it follows each shape, and other tenants.

    A block keeps the most that all later blocks could keep too. As the later ones get fewer, they keep more.
    """

    def __init__(self, blocks: int, graphs: bool) -> None:
        self.blocks, self.graphs = blocks, graphs
        self.updates = 0  # that have begun their backward pass
        self.encoder_bytes = 0.0  # the working memory of an encoder in the step, which graphs would not share
        self._kept: dict[tuple, int] = {}
        self._said: set[tuple] = set()
        self._modes: list[Mode] = []
        self._roomy_sizes: set[tuple[int, int]] = set()
        self._was_tight = False

    def admits_graphs(self, inputs: Sequence[Tensor]) -> bool:
        """Graphs hold their memory. So they wait until inputs this large have fitted, and until none have not."""
        values, rows = _size(inputs)
        return not self._was_tight and any(values <= most and rows <= longest for most, longest in self._roomy_sizes)

    @torch.compiler.disable
    def mode(self, index: int, block: nn.Module, inputs: Any, forward: Callable[[], Any]) -> Mode:
        tensors = internals.tensors_in(inputs)
        if not tensors or (self.graphs and self.admits_graphs(tensors)):
            return False
        x, left = tensors[0], self.blocks - index
        mode: Mode = False
        free = room(x.device)
        if free is not None and left > 1:  # the last block would recompute at once
            if (key := (type(block), *(tensor.shape for tensor in tensors))) not in self._kept:
                self._kept[key] = _kept_bytes(forward, [*block.parameters(), *tensors[1:]], x.device)
            mode = _first_that_fits(self._kept[key], x.nbytes, _gradient_bytes(block), left, free)
            # Recomputing exchanges tokens again, so ranks that share them must choose alike.
            mode = _BY_MEMORY[int(splitting_group().least(_BY_MEMORY.index(mode)))]
        self._modes = [*self._modes[:index], mode]
        if left == 1:
            self._conclude(tensors, free)
        return mode

    def _conclude(self, inputs: Sequence[Tensor], free: float | None) -> None:
        x, wholly, partly = inputs[0], self._modes.count(True), self._modes.count("selective")
        self._was_tight |= bool(wholly or partly) or (free is not None and free < self.encoder_bytes)
        if self.updates < 2:  # the optimizer's state is still to come
            return
        self._roomy_sizes.add(_size(inputs))
        if (wholly or partly) and x.shape not in self._said:
            self._said.add(x.shape)
            log.info(
                f"To fit inputs of {tuple(x.shape)} in memory, {wholly} of {self.blocks} blocks are recomputed wholly "
                f"and {partly} without their self-attention."
            )


def _size(inputs: Sequence[Tensor]) -> tuple[int, int]:
    """The tokens' values, and the rows of any text."""
    return inputs[0].numel(), sum(text.shape[:2].numel() for text in inputs[1:2])


def _first_that_fits(kept: float, input_bytes: float, gradient_bytes: int, blocks: int, free: float) -> Mode:
    """The backward pass trades each block's activations for its gradients, so the larger of the two counts."""
    costs: dict[Mode, float] = {False: kept, "selective": _SELECTIVE_INPUTS * input_bytes}
    for mode, cost in costs.items():
        if (blocks - 1) * max(cost, gradient_bytes) + _WORKSPACE * kept <= free:
            return mode
    return True


def _gradient_bytes(block: nn.Module) -> int:
    return 4 * sum(weight.numel() for weight in block.parameters() if weight.requires_grad and weight.grad is None)


def _kept_bytes(forward: Callable[[], Any], held: list[Tensor], device: torch.device) -> int:
    """What one forward pass saves for its backward pass, besides the tensors that are `held` anyway."""
    saved = {}

    def note(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
    ):
        forward()
    shared = {tensor.untyped_storage().data_ptr() for tensor in held}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in shared)


def planned_modes(kept: float, input_bytes: float, blocks: int, card: float, taken: float) -> list[Mode]:
    """What a `MemoryPlan` will choose on a card of that size, once so much is taken by all but the activations."""
    modes: list[Mode] = []
    free = USABLE_SHARE * card - taken
    for left in range(blocks, 1, -1):
        modes.append(_first_that_fits(kept, input_bytes, 0, left, free))
        free -= {False: kept, "selective": _SELECTIVE_INPUTS * input_bytes, True: input_bytes}[modes[-1]]
    return [*modes, False]
