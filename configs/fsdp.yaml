# Overlay: the model sharded over all devices, computing in bf16
trainer:
  devices: auto
  precision: bf16-mixed
  strategy:
    class_path: lightning_cosmos.parallel.FSDP2Strategy
    init_args:
      shard_size: null # for HSDP, the ranks that share one copy: often a node's GPUs
