# A tiny robot policy, in the built-in world or on --data.root: minutes on a CPU
trainer:
  default_root_dir: runs/policy_quickstart
  accelerator: cpu
  max_steps: 2000
  log_every_n_steps: 50
model:
  class_path: lightning_cosmos.modules.PolicyModule
  init_args:
    net:
      class_path: lightning_cosmos.networks.PolicyDiT
      init_args:
        num_attention_heads: 4
        attention_head_dim: 24
        num_layers: 2
        mlp_ratio: 2.0
        text_embed_dim: 32
        adaln_lora_dim: 32
        stem_channels: [16, 32]
        stem_blocks: 0
        keypoints: 16
        patch_size: 8
    objective:
      class_path: lightning_cosmos.diffusion.PolicyEDM
      init_args:
        scaling: edm
        sigma_data: 0.5
        p_mean: -0.5
        adjust_video_noise: false
        high_sigma_ratio: 0.2
        high_sigma_range: [1.0, 10.0]
        sigma_conditional: 1.0e-4
        sigma_min: 0.1
        sigma_max: 10.0
    text_encoder:
      class_path: lightning_cosmos.networks.HashTextEncoder
      init_args: {dim: 32, max_length: 16}
    augmentation: {crop_area: 1.0, rotation: 0.0, brightness: 0.0, contrast: 0.0, saturation: 0.0, hue: 0.0}
    action_loss_multiplier: 4.0
    execute_steps: 4
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 2.0e-3, betas: [0.9, 0.99], weight_decay: 0.01}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 50, cycle_lengths: 2000, f_min: 0.1}
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    demo_files: 1000 # episodes, used when there is no root
    chunk_size: 8
    gamma: 0.9
    height: 32
    width: 32
    batch_size: 32
validation: {every_n: 500, on_start: true}
checkpoint: {every_n: 500}
