# The moving shapes at a larger size, until they follow their captions: minutes on a GPU
trainer:
  default_root_dir: runs/shapes
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 1500
  log_every_n_steps: 50
model:
  net:
    class_path: lightning_cosmos.networks.CosmosDiT
    init_args:
      in_channels: 4
      out_channels: 3
      num_attention_heads: 6
      attention_head_dim: 64
      num_layers: 5
      text_embed_dim: 64
      adaln_lora_dim: 32
      patch_size: [1, 4, 4]
      rope_scale: [0.02, 0.02, 0.02] # shorter RoPE wavelengths, for so few patches
  objective:
    class_path: lightning_cosmos.diffusion.RectifiedFlow
    init_args: {time_distribution: uniform}
  text_encoder:
    class_path: lightning_cosmos.networks.HashTextEncoder
    init_args: {dim: 64, max_length: 8}
  conditioning:
    frame_probabilities: [0.6, 0.15, 0.25]
    frame_dropout: 0.0
    text_dropout: 0.1
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.5e-3, betas: [0.9, 0.99], weight_decay: 0.01}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
    init_args: {warm_up_steps: 100, cycle_lengths: 1500, f_min: 0.1}
data:
  demo_files: 1000
  num_frames: 8
  height: 32
  width: 32
  batch_size: 64
  image_fraction: 0.05
  num_workers: 3
validation: {every_n: 250, on_start: true}
preview: {every_n: 1000, num_samples: 8, guidance: 1.0}
