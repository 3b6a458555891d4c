"""Triton kernels, each beside a plain PyTorch reference, which serves other devices and the tests."""
