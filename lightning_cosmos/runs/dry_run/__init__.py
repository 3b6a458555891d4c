"""`cosmos fit --dry-run`: whether a config fits its GPUs, how long a step takes, and what would make it fit."""
