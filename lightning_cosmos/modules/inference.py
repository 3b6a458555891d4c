"""How a sampler calls the network: its precision, guidance, and speed."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_cosmos.diffusion import EDM, Objective, PolicyEDM, RectifiedFlow
from lightning_cosmos.diffusion.objective import Net, bind, guided, guided_in_one_batch
from lightning_cosmos.errors import require
from lightning_cosmos.modules.inputs import BatchInputs, ModelInputs
from lightning_cosmos.networks.fast.matrices import Shortcuts
from lightning_cosmos.networks.fast.sampling import SamplingPath, round_for_good

Precision = Literal["float32", "bfloat16", "float16", "float8"]

_MOST_TOKENS = 1 << 16  # of both of guidance's branches; a larger batch would gain nothing, and take twice the memory
_FEWEST_UNREAD = 0.1  # of the frames, to repay a last block of another shape


class _Settings(NamedTuple):
    path: SamplingPath
    dtype: Precision | None = None
    compile: bool | None = None
    progress: bool = False


class Inference(BatchInputs):
    objective: Objective
    _settings: _Settings | None = None
    _before_call: tuple[Callable[[], None], ...] = ()

    @contextmanager
    def inference(
        self,
        dtype: Precision | None = None,
        compile: bool | None = None,
        progress: bool = False,
        *,
        path: SamplingPath | None = None,
    ) -> Iterator[None]:
        """Calls of `generate` inside share their cast weights and CUDA graphs, and by default its precision."""
        outer = self._settings or _Settings(SamplingPath())
        dtype = dtype or outer.dtype
        settings = _Settings(path or outer.path, dtype, outer.compile if compile is None else compile, progress)
        with precision(self.device, dtype), _setting(self, "_settings", settings):
            yield

    def before_each_call(self, function: Callable[[], None]) -> Any:
        """A context in which a sampler calls `function` before each of its steps."""
        return _setting(self, "_before_call", (*self._before_call, function))

    def round_for_sampling(self, device: torch.device, dtype: Precision | None) -> None:
        """Keep the large matrices only in the precision that they will sample in. It cannot train afterwards."""
        with precision(device, dtype):
            if torch.is_autocast_enabled(device.type):
                round_for_good(self._network, torch.get_autocast_dtype(device.type))

    def _denoiser(self) -> Callable[..., Tensor]:
        """The network, as a function of the latents in `ModelInputs`."""
        return self.net

    @contextmanager
    def _sampler_net(self, inputs: ModelInputs, negative: Tensor, guidance: float, steps: int) -> Iterator[Net]:
        (latents, text, given_BT, _, extra), network = inputs, self._network
        assert given_BT is not None
        settings, is_stock = self._settings or _Settings(SamplingPath()), network.takes_shortcuts()
        is_small = 2 * len(text) * network.tokens(latents.shape[2:]) <= _MOST_TOKENS
        twins = bool(guidance) and is_stock and is_small and text.shape == negative.shape
        if twins:
            doubled = {name: _twice(rows, len(text)) for name, rows in extra.items()}
            both = bind(self._denoiser(), torch.cat([text, negative]), given_BT.repeat(2, 1), doubled)
            net = guided_in_one_batch(both, guidance)
        else:
            branches = (bind(self._denoiser(), each, given_BT, extra) for each in (text, negative.contiguous()))
            net = guided(next(branches), next(branches), guidance)
        calls, fp8 = steps * (2 if guidance and not twins else 1), settings.dtype == "float8"
        with ExitStack() as stack:
            stack.enter_context(settings.path.lending(network, fp8, settings.compile, calls, self.global_step))
            # This waits for the GPU, so it comes last: the checks above run while the VAE is still encoding.
            unread = self._unread(int(given_BT.all(0).cumprod(0).sum()), given_BT.shape[1]) if is_stock else 0
            stack.enter_context(network.taking(Shortcuts(unread, twins)))
            advance = [stack.enter_context(_progress_bar(steps))] if settings.progress else []

            def call(x: Tensor, timestep: Tensor) -> Tensor:
                for function in (*self._before_call, *advance):
                    function()
                return net(x, timestep)

            yield call

    def _unread(self, given: int, frames: int) -> int:
        """Of so many leading given frames, those whose prediction can be skipped. Our objectives never read it."""
        is_ours = type(self.objective) in (EDM, PolicyEDM, RectifiedFlow)
        return given if is_ours and _FEWEST_UNREAD * frames <= given < frames else 0


def precision(device: torch.device, dtype: str | None) -> torch.autocast:
    require(dtype in (None, *get_args(Precision)), f"dtype is {dtype!r}; use float32, bfloat16, float16 or float8.")
    if dtype is None and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type)
    dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")
    return torch.autocast(device.type, torch.float16 if dtype == "float16" else torch.bfloat16, dtype != "float32")


def _twice(rows: Any, count: int) -> Any:
    return torch.cat([rows.expand(count, *rows.shape[1:])] * 2) if isinstance(rows, Tensor) else rows


@contextmanager
def _setting(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _progress_bar(steps: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    is_seen = bool(importlib.util.find_spec("ipywidgets")) if console.is_jupyter else console.is_terminal
    if not is_seen:
        yield lambda: None
        return
    with Progress(console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Sampling", total=steps)
        yield lambda: bar.update(task, advance=1, refresh=True)
