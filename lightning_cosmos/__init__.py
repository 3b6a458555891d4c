"""Train and post-train Cosmos video world models on PyTorch Lightning."""

from typing import TYPE_CHECKING, Any

from lightning_cosmos.errors import CosmosError, InputError, RunError

if TYPE_CHECKING:
    from lightning_cosmos.cli.wiring import build

__version__ = "0.1.0"
__all__ = ["CosmosError", "InputError", "RunError", "build"]


def __getattr__(name: str) -> Any:
    if name == "build":  # on first use, because it imports Lightning
        from lightning_cosmos.cli.wiring import build

        return build
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
