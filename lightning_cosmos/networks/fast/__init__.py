"""Compiled blocks, rounded weights, FP8 and CUDA graphs. `path.FastPath` owns them all."""
