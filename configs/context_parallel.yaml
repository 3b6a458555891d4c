# Overlay: the devices share each sample, for clips too long for one
context_parallel: all # or how many do; add `--config fsdp` to shard the weights too
trainer:
  devices: auto
