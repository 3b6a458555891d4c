# A tiny Cosmos 3 generator on moving shapes, from scratch: minutes on a CPU, nothing to download
trainer:
  default_root_dir: runs/cosmos3_quickstart
  accelerator: cpu
  max_steps: 1200
  log_every_n_steps: 50
model:
  net:
    class_path: lightning_cosmos.networks.Cosmos3DiT
    init_args:
      hidden_size: 96
      intermediate_size: 192
      num_hidden_layers: 3
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 24
      latent_channel: 3 # RGB
      latent_patch_size: 4
      rope_theta: 50.0 # shorter wavelengths, for so few patches
      rope_axes_dim: [4, 4, 4]
      base_fps: 8
      unified_3d_mrope_temporal_modality_margin: 0
      timestep_scale: 0.02
  objective:
    class_path: lightning_cosmos.diffusion.Cosmos3Flow
    init_args: {shift: 6.0, prediction: data, guidance: 1.0, sampling_shift: 6.0}
  text_encoder: # in place of a text tower: a word's keys and values are fixed random numbers
    class_path: lightning_cosmos.networks.HashTextEncoder
    init_args: {dim: 288, max_length: 8} # layers x 2 x key and value heads x head_dim
  conditioning: {frame_probabilities: [0.7, 0.2, 0.1], frame_dropout: 0.0, text_dropout: 0.1}
  optimizer:
    class_path: lightning_cosmos.modules.Muon
    init_args: {lr: 1.0e-2, betas: [0.9, 0.99], weight_decay: 0.01}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaCosine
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
