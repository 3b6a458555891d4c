"""A trained policy at work: predict, plan, roll out and serve."""
