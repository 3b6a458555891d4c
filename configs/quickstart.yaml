# A tiny model on moving shapes: minutes on a CPU, nothing to download
trainer:
  default_root_dir: runs/quickstart
  accelerator: cpu
  max_steps: 1200
  log_every_n_steps: 50
model:
  net:
    class_path: lightning_cosmos.networks.CosmosDiT
    init_args:
      in_channels: 4 # RGB and the mask of conditioning frames
      out_channels: 3
      num_attention_heads: 4
      attention_head_dim: 24
      num_layers: 3
      mlp_ratio: 2.0
      text_embed_dim: 32
      adaln_lora_dim: 16
      patch_size: [1, 4, 4]
      rope_scale: [0.02, 0.02, 0.02] # shorter RoPE wavelengths, for so few patches
  objective:
    class_path: lightning_cosmos.diffusion.RectifiedFlow
    init_args: {shift: 6.0, prediction: data}
  text_encoder:
    class_path: lightning_cosmos.networks.HashTextEncoder
    init_args: {dim: 32, max_length: 8}
  conditioning:
    frame_probabilities: [0.8, 0.1, 0.1]
    frame_dropout: 0.0
    text_dropout: 0.1
  optimizer:
    class_path: lightning_cosmos.modules.Muon
    init_args: {lr: 1.0e-2, betas: [0.9, 0.99], weight_decay: 0.01}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
    init_args: {warm_up_steps: 30, f_start: 0.03, cycle_lengths: 1200, f_min: 0.1}
data:
  demo_files: 400 # used when there is no root
  num_frames: 4
  height: 16
  width: 16
  batch_size: 16
  image_fraction: 0.2
  val_fraction: 0.1
validation: {every_n: 250, on_start: true}
preview: {every_n: 500, num_samples: 8, steps: 20, guidance: 1.0, fps: 4}
checkpoint: {every_n: 250}
