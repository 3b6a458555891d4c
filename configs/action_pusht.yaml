# A world model of PushT, from scratch: minutes on a GPU. `cosmos pusht` builds its data
trainer:
  default_root_dir: runs/action_pusht
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 8000
  max_time: "00:00:09:00"
  log_every_n_steps: 100
model:
  class_path: lightning_cosmos.modules.ActionModule
  init_args:
    net:
      class_path: lightning_cosmos.networks.CosmosDiT
      init_args:
        in_channels: 4 # RGB and the mask of conditioning frames
        out_channels: 3
        num_attention_heads: 6
        attention_head_dim: 64
        num_layers: 6
        text_embed_dim: 32
        adaln_lora_dim: 128
        patch_size: [1, 8, 8]
        rope_scale: [0.02, 0.02, 0.02] # shorter RoPE wavelengths, for so few patches
    objective:
      class_path: lightning_cosmos.diffusion.RectifiedFlow
      init_args: {shift: 12.0, prediction: data, sampling_steps: 8}
    optimizer:
      class_path: lightning_cosmos.modules.Muon
      init_args: {lr: 3.0e-3, betas: [0.9, 0.99], weight_decay: 0.05}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 100, cycle_lengths: 8000, f_min: 0.02}
    cuda_graphs: true
    val_noise_levels: 4
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    root: data/pusht
    chunk_size: 8
    height: 96
    width: 96
    batch_size: 32
    val_fraction: 0.1
    val_seed: 0
    num_workers: 4
    frame_cache_mb: 2048
validation: {every_n: 2000}
checkpoint: {every_n: 2000}
