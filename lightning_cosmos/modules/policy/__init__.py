"""Cosmos Policy: actions, future state and value as latent frames."""
