"""What the trainer asks of a network."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_cosmos.errors import InputError, listed, log, require
from lightning_cosmos.networks import state_dicts
from lightning_cosmos.networks.fast.matrices import NO_SHORTCUTS, Shortcuts
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.context import UNSPLIT, Split, check_divides, splitting_group
from lightning_cosmos.storage.recipes import Recorded
from lightning_cosmos.storage.redaction import redact


class Pretrained(NamedTuple):
    """Released weights, under the network's own names."""

    architecture: dict[str, Any]
    weights: dict[str, Tensor]
    name_in_file: Callable[[str], str] = str
    widened: Collection[str] = ()  # padded with zeros, for inputs that the release lacks
    release: str | None = None  # the model that the shapes are of, if the files do not record their settings
    prediction: str = "velocity"  # as in `RectifiedFlow`

    def merged(self, lora_alpha: float | None, source: str) -> "Pretrained":
        """With any LoRA adapters among the weights added to their layers."""
        return self._replace(weights=state_dicts.merged(self.weights, lora_alpha, source))

    def fingerprint(self) -> str:
        """Of a few values of every tensor, in any format or precision that holds them."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(self.weights[name].flatten()[:64].bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]


class Network(Recorded, nn.Module):
    """Base for denoising networks. A subclass defines `forward`; the other methods have defaults.

    `forward(x_BCTHW, timestep_BT, text_BLE, *, condition_mask, padding_mask, **extra_inputs)` returns a prediction
    shaped like the latents. LoRA adapts the layers that are a `Projection`.
    """

    init_seed = 0  # rank 0's reaches all ranks before `reset_parameters` fills weights on the meta device
    new_weights: Collection[str] = ()  # that the released files which it has loaded lack, wholly or in part
    reads_slots = False  # a policy then tells it what each frame holds, in the argument `slots`
    reads_fps = False  # it then gets the frame rate of each clip, in the argument `fps`
    prediction = "velocity"  # what an export records that its weights put out
    block_runner: Any = None  # lent by `FastPath` for a training step, or by `SamplingPath`
    _shortcuts = NO_SHORTCUTS

    def size_limits(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What latent (frames, height, width) must be multiples of, and the largest."""
        return (1, 1, 1), (1 << 20,) * 3

    def tokens(self, latent_size: tuple[int, ...]) -> int:
        """Of one sample, for the throughput; 0 if unknown."""
        return 0

    def training_flops(self, latent_size: tuple[int, ...], text_tokens: int) -> float:
        """Of one sample's forward and backward pass, for MFU; 0 if unknown."""
        return 0.0

    def repeated_blocks(self) -> list[nn.Module]:
        """The units of sharding, compilation and recomputation. By default the members of the outermost ModuleLists."""
        return [block for child in self.children() for block in blocks_in(child)]

    def stacked_blocks(self) -> nn.ModuleList:
        """The `StackedBlock`s that `forward` hands to `block_runner`, if it does."""
        return nn.ModuleList()

    def heads_to_split(self) -> int:
        """Self-attention's heads, or the fewer that its keys have, if `forward` uses `split_tokens`; otherwise 0."""
        return 0

    def check_split(self, ranks: int) -> None:
        problem = f"{type(self).__name__} cannot split its tokens over ranks, or has blocks of another class."
        require(heads := self.heads_to_split(), f"{problem} Leave context parallelism out.")
        check_divides(ranks, heads, f"the {heads} attention heads of {type(self).__name__}")

    def split_tokens(self, rows: int, length: int) -> Split:
        """This rank's share of a call's tokens, which lie in rows: all of them, outside context parallelism."""
        if (group := splitting_group()).size == 1:
            return UNSPLIT
        self.check_split(group.size)
        return Split(rows, length, group.rank, group.size, group.number)

    def run_blocks(self, x: Tensor, *conditions: Tensor, split: Split = UNSPLIT) -> Tensor:
        """The `stacked_blocks` in turn, on the fast path if it is lent. They get `split` if there is one."""
        if torch.is_grad_enabled() and not x.requires_grad:
            x.requires_grad_()  # under LoRA, so that the first block shares the others' compiled graph
        blocks = list(self.stacked_blocks())
        shortcuts = self._shortcuts if split.ranks == 1 else Shortcuts(twins=self._shortcuts.twins, split=split)
        if (runner := self._runner()) is not None:
            return runner.run(blocks, x, *conditions, shortcuts=shortcuts)
        for index, block in enumerate(blocks):
            x = block(x, *conditions, **shortcuts.of_block(index, len(blocks)))
        return x

    def once(self, function: Callable[..., Any], tensor: Tensor, *settings: Any) -> Any:
        """`function(tensor, *settings)`, which a sampler that passes the same tensor again gets without the work."""
        if (runner := self._runner()) is not None and not runner.with_gradients:
            return runner.once(function, tensor, *settings)
        return function(tensor, *settings)

    def _runner(self) -> Any:
        """Someone who compiles the whole model wants the blocks in that graph."""
        if self.block_runner is None or torch.compiler.is_compiling():
            return None
        return self.block_runner if self.block_runner.with_gradients == torch.is_grad_enabled() else None

    def takes_shortcuts(self) -> bool:
        """Whether no code of a user's would notice `Shortcuts`, or guidance's branches in one batch."""
        return False

    @contextmanager
    def taking(self, shortcuts: Shortcuts) -> Iterator[None]:
        before, self._shortcuts = self._shortcuts, shortcuts
        try:
            yield
        finally:
            self._shortcuts = before

    def open_weights(self, source: str, ema: bool | None) -> Pretrained:
        """Read released files for this network."""
        raise InputError("This network reads no released weights. `pretrained` needs one that does, such as CosmosDiT.")

    def set_rope_scale(self, rope_scale: Sequence[float]) -> None:
        """Take the module's `pretrained_rope_scale`."""
        raise InputError("This network has no rope_scale to set. Leave pretrained_rope_scale out.")

    def follow(self, trained: Mapping[str, Any]) -> None:
        """Runs when a checkpoint loads, with the arguments of the `export_recipe` that it was trained under."""

    def check_settings(self) -> None:
        """Refuse to run while a setting is unknown, as neither the files, the user nor a checkpoint gave it."""

    def write_weights(self, weights: dict[str, Tensor], format: str, place: str) -> None:
        """Write a state dict without adapters as `diffusers` or `nvidia` files."""
        raise InputError(f"{type(self).__name__} has no {format} format. Define its write_weights().")

    def export_recipe(self) -> dict[str, Any]:
        """The class and arguments whose `write_weights` exports a run, perhaps where this class is not defined."""
        return self.recipe()

    def added_weights(self) -> list[str]:
        """Names that released files may lack."""
        return []

    def init_added_weights(self, names: list[str]) -> None:
        """Runs after loading released files that lack these, to make the network start at their outputs."""

    def check_weights(self, weights: Mapping[str, Tensor], source: str, spell: Callable = str) -> None:
        """Refuse weights that would load only in part."""
        shapes = {name: tensor.shape for name, tensor in self.state_dict().items() if not is_adapter(name)}
        added = self.added_weights()
        faults = [f"{spell(name)} is missing" for name in shapes if name not in weights and name not in added]
        faults += [f"{spell(name)} has no place in the network" for name in weights if name not in shapes]
        faults += [
            f"{spell(name)} is {tuple(weights[name].shape)} instead of {tuple(shape)}"
            for name, shape in shapes.items()
            if name in weights and weights[name].shape != shape
        ]
        more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
        remedy = "Check that the files are complete, and those of a model of this kind and size."
        require(not faults, f"The weights in {source} do not fit: {'; '.join(faults[:3])}{more}. {remedy}")

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Copy this rank's part of each tensor."""
        sharding.fill(self.state_dict(), weights)

    def load_released(self, source: str, ema: bool | None = None, lora_alpha: float | None = None) -> Pretrained:
        """Open, check and load released files, and start the parts that they lack."""
        require(
            not any(".base_layer." in name for name in self.state_dict()),
            f"The network has peft's adapters already, so {redact(source)} does not fit it. Load the weights with "
            "from_pretrained, then inject the adapters, and give that network as `net` without `pretrained`.",
        )
        base = self.open_weights(source, ema).merged(lora_alpha, source)
        self.check_weights(base.weights, source, base.name_in_file)
        self.load_weights(base.weights)
        added = [name for name in self.added_weights() if name not in base.weights]
        if new := [*added, *base.widened]:
            log.info(f"New or wider in {type(self).__name__} than in {redact(source)}: {listed(new)}")
        if added:
            self.init_added_weights(added)
        self.new_weights = new
        return base


def blocks_in(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, Network):
        return module.repeated_blocks()
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_in(child)]


def materialise(module: nn.Module, device: torch.device, reset: bool = True) -> None:
    """Give tensors on the meta device their memory and, with `reset`, values. The others keep theirs."""
    made = {name: sharding.local(tensor) for name, tensor in _tensors(module) if not tensor.is_meta}
    module.to_empty(device=device)
    if reset:
        _reset(module)
    for name, tensor in _tensors(module):
        if name in made:
            sharding.local(tensor).copy_(made[name])


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None):
        reset()
        return
    own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    require(not own, f"{type(module).__name__} was built on the meta device. Give it a reset_parameters() method.")
    for child in module.children():
        _reset(child)
