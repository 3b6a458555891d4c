"""A small network for policies that are trained from scratch."""
