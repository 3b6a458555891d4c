# Cosmos 3 Edge on your own robot: a world model, or with --model.mode a policy; needs --data.root and an 80 GB GPU
trainer:
  default_root_dir: runs/action_cosmos3_edge
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 20000
  accumulate_grad_batches: 4
model:
  class_path: lightning_cosmos.modules.Cosmos3ActionModule
  init_args:
    pretrained: nvidia/Cosmos3-Edge # the text tower and the VAE come from here too
    mode: forward_dynamics
    normalization: quantiles
    tokenizer:
      class_path: lightning_cosmos.networks.Wan22Tokenizer
      init_args: {dtype: bfloat16}
    text_encoder:
      class_path: lightning_cosmos.networks.Cosmos3TextEncoder
      init_args: {dtype: bfloat16}
    conditioning: {text_dropout: 0.1}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 4.0e-5, betas: [0.9, 0.99], eps: 1.0e-8, weight_decay: 0.05}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 0, cycle_lengths: 20000, f_min: 0.0}
    compile: true
    activation_checkpointing: auto
    val_noise_levels: 4
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    chunk_size: 16
    height: 256
    width: 256
    batch_size: 16
    num_workers: 8
    val_seed: 0
grad_clip: {clip_norm: 1.0}
validation: {every_n: 1000, on_start: true}
evaluation: {every_n: 2000, samples: 4, features: null}
checkpoint: {every_n: 1000}
