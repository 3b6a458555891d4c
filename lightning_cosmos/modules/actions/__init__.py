"""Models that learn from clips of a robot and the actions between their frames."""
