"""What a batch asks of a step, and what the step answers, when noise levels are fixed."""

LEVEL_COUNT = "fixed_noise_levels"  # in a batch: score each sample at so many levels
SAMPLE_LOSSES = "sample_losses"  # in a step's output: (B, levels), or (B,)
LEVELS = "noise_levels"  # likewise: (levels,), rising
