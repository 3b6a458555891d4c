"""How a sampler calls the network: its precision, guidance, and speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from lightning_cosmos.diffusion.objective import Net, bind, guided
from lightning_cosmos.errors import require
from lightning_cosmos.modules.inputs import BatchInputs, ModelInputs

Precision = Literal["float32", "bfloat16", "float16"]


class Inference(BatchInputs):
    @contextmanager
    def inference(
        self, dtype: Precision | None = None, compile: bool | None = None, progress: bool = False
    ) -> Iterator[None]:
        with precision(self.device, dtype):
            yield

    @contextmanager
    def _sampler_net(self, inputs: ModelInputs, negative: Tensor, guidance: float, steps: int) -> Iterator[Net]:
        assert inputs.given is not None
        texts = (inputs.text, negative.contiguous())
        conditional, unconditional = (bind(self.net, each, inputs.given, inputs.extra) for each in texts)
        yield guided(conditional, unconditional, guidance)


def precision(device: torch.device, dtype: str | None) -> torch.autocast:
    require(dtype in (None, "float32", "bfloat16", "float16"), f"dtype is {dtype!r}; use float32, bfloat16 or float16.")
    if dtype is None and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type)
    dtype = dtype or ("bfloat16" if device.type == "cuda" else "float32")
    return torch.autocast(device.type, torch.float16 if dtype == "float16" else torch.bfloat16, dtype != "float32")
