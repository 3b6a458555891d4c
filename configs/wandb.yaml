# Overlay: also log to Weights & Biases; offline if there is no API key
wandb:
  project: lightning_cosmos
