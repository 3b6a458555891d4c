"""What a batch asks of a step, and what the step answers, when noise levels are fixed."""

LEVEL_COUNT = "fixed_noise_levels"  # in a batch: score each sample at so many levels
SAMPLE_LOSSES = "sample_losses"  # in a step's output: (B, levels), or (B,)
OTHER_LOSS = "loss_other_actions"  # likewise: a world model's loss with another sample's actions
OTHER_SAMPLE_LOSSES = "sample_losses_other_actions"
LEVELS = "noise_levels"  # likewise: (levels,), rising
LEAST_RATIO = 1.01  # of `OTHER_LOSS` to the loss, in a model that follows its actions
