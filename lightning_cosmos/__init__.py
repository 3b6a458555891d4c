"""Train and post-train Cosmos video world models on PyTorch Lightning."""

__version__ = "0.1.0"
