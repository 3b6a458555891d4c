# A tiny world model that follows actions, in the built-in robot world or on --data.root: minutes on a CPU
trainer:
  default_root_dir: runs/action_quickstart
  accelerator: cpu
  max_steps: 1500
  log_every_n_steps: 50
model:
  class_path: lightning_cosmos.modules.ActionModule
  init_args:
    net:
      class_path: lightning_cosmos.networks.CosmosDiT
      init_args:
        in_channels: 4 # RGB and the mask of conditioning frames
        out_channels: 3
        num_attention_heads: 4
        attention_head_dim: 24
        num_layers: 3
        mlp_ratio: 2.0
        text_embed_dim: 8
        adaln_lora_dim: 16
        patch_size: [1, 4, 4]
        rope_scale: [0.02, 0.02, 0.02] # shorter RoPE wavelengths, for so few patches
    objective:
      class_path: lightning_cosmos.diffusion.RectifiedFlow
      init_args: {shift: 6.0, prediction: data, sampling_steps: 8}
    optimizer:
      class_path: lightning_cosmos.modules.Muon
      init_args: {lr: 1.0e-2, betas: [0.9, 0.99], weight_decay: 0.01}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 30, f_start: 0.03, cycle_lengths: 1500, f_min: 0.1}
    val_noise_levels: 4
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    demo_files: 400 # episodes, used when there is no root
    chunk_size: 4
    height: 16
    width: 16
    batch_size: 12
    max_val_samples: 64
    val_seed: 0
validation: {every_n: 500, on_start: true}
checkpoint: {every_n: 500}
evaluation: {every_n: 1500, samples: 8, features: null}
