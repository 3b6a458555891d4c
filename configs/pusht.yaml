# A policy for PushT from pictures, from scratch: minutes on a GPU. `cosmos pusht` builds its data
trainer:
  default_root_dir: runs/pusht
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 6000
  log_every_n_steps: 100
model:
  class_path: lightning_cosmos.modules.PolicyModule
  init_args:
    net:
      class_path: lightning_cosmos.networks.PolicyDiT
      init_args:
        num_attention_heads: 6
        attention_head_dim: 64
        num_layers: 6
        text_embed_dim: 32
        adaln_lora_dim: 128
        stem_channels: [32, 64, 128]
        stem_blocks: 1
        keypoints: 32
        patch_size: 16
    objective:
      class_path: lightning_cosmos.diffusion.PolicyEDM
      init_args:
        scaling: edm
        sigma_data: 0.5
        p_mean: -1.5
        p_std: 1.4
        adjust_video_noise: false
        high_sigma_strategy: none
        sigma_conditional: 1.0e-4
        sigma_min: 0.005
        sigma_max: 10.0
    text_encoder:
      class_path: lightning_cosmos.networks.HashTextEncoder
      init_args: {dim: 32, max_length: 8}
    augmentation: {crop_area: 0.8, rotation: 0.0, brightness: 0.0, contrast: 0.0, saturation: 0.0, hue: 0.0}
    future_state: false
    future_pictures: false
    value: false
    execute_steps: 8
    sampler_steps: 10
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-3, betas: [0.9, 0.99], weight_decay: 0.05}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 300, cycle_lengths: 6000, f_min: 0.01}
    cuda_graphs: true
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    root: data/pusht
    chunk_size: 16
    height: 96
    width: 96
    batch_size: 256
    val_fraction: 0.0 # all 206 demonstrations train; `cosmos rollout` is the test
    num_workers: 4
    frame_cache_mb: 2048
validation: {every_n: 2000}
checkpoint: {every_n: 2000}
