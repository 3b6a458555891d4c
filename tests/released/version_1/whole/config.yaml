seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 3
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: whole
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_cosmos.modules.DiffusionModule
  init_args:
    net:
      class_path: lightning_cosmos.networks.CosmosDiT
      init_args:
        in_channels: 4
        out_channels: 3
        num_attention_heads: 1
        attention_head_dim: 12
        num_layers: 1
        mlp_ratio: 1.0
        text_embed_dim: 4
        adaln_lora_dim: 2
        max_size:
        - 128
        - 240
        - 240
        patch_size:
        - 1
        - 2
        - 2
        rope_scale:
        - 0.02
        - 0.02
        - 0.02
        concat_padding_mask: true
        crossattn_proj_in_channels: null
        meta_init: false
    objective:
      class_path: lightning_cosmos.diffusion.RectifiedFlow
      init_args:
        shift: 2.0
        time_distribution: logit_normal
        conditional_frame_timestep: -1.0
        solver: unipc
    tokenizer: null
    text_encoder:
      class_path: lightning_cosmos.networks.HashTextEncoder
      init_args:
        max_length: 8
        dim: 4
    conditioning:
      class_path: lightning_cosmos.diffusion.Conditioning
      init_args:
        frame_probabilities:
        - 0.4
        - 0.3
        - 0.3
        frame_dropout: 0.0
        text_dropout: 0.1
    pretrained: null
    pretrained_ema: null
    lora: null
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.03
        betas:
        - 0.9
        - 0.99
        eps: 0.0001
        weight_decay: 0.01
        amsgrad: false
        maximize: false
        foreach: null
        capturable: false
        differentiable: false
        fused: null
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args:
        warm_up_steps: 3
        cycle_lengths: 10000000000000
        f_start: 0.03
        f_max: 1.0
        f_min: 1.0
    compile: false
    activation_checkpointing: false
    fp8: false
    memory_format: preserve
    init_from: null
    init_from_ema: false
data:
  class_path: lightning_cosmos.data.FolderDataModule
  init_args:
    root: data
    num_frames: 3
    height: 4
    width: 4
    batch_size: 2
    image_fraction: 0.2
    fps: null
    clip_stride: null
    val_fraction: 0.1
    max_val_files: 64
    cache: null
    text_length: 512
    num_workers: 0
    frame_cache_mb: 256
    max_failed_fraction: 0.1
    seed: null
    demo_files: 20
watchdog:
  class_path: lightning_cosmos.callbacks.Watchdog
  init_args:
    timeout: 1800.0
job_info: null
parameter_report:
  class_path: lightning_cosmos.callbacks.ParameterReport
  init_args: {}
grad_clip:
  class_path: lightning_cosmos.callbacks.GradClip
  init_args:
    clip_norm: 1.0
    force_finite: true
    modality_fn: null
ema:
  class_path: lightning_cosmos.callbacks.PowerEMA
  init_args:
    rate: 0.1
    iteration_shift: 0
loss_record:
  class_path: lightning_cosmos.callbacks.LossRecord
  init_args:
    logging_iter_multiplier: 1
    save_dir: null
    save_every_log_n: 1
    acc_freq: null
    modality_fn: null
    batch_size_fn: null
long_loss_record:
  class_path: lightning_cosmos.callbacks.LossRecord
  init_args:
    logging_iter_multiplier: 10
    save_dir: null
    save_every_log_n: 1
    acc_freq: null
    modality_fn: null
    batch_size_fn: null
optimizer_monitor:
  class_path: lightning_cosmos.callbacks.OptimizerMonitor
  init_args:
    every_n: null
memory_monitor:
  class_path: lightning_cosmos.callbacks.GPUMemoryMonitor
  init_args:
    every_n: null
    device: null
iter_speed:
  class_path: lightning_cosmos.callbacks.IterSpeed
  init_args:
    every_n: null
    hit_thres: 5
    save_dir: null
    save_every_log_n: 10
    peak_flops: null
    batch_size_fn: null
phase_timer:
  class_path: lightning_cosmos.callbacks.PhaseTimer
  init_args:
    every_n: null
divergence_guard:
  class_path: lightning_cosmos.callbacks.DivergenceGuard
  init_args:
    max_unstable_steps: 50
validation:
  class_path: lightning_cosmos.callbacks.Validation
  init_args:
    every_n: 3
    on_start: true
    on_end: false
preview: null
checkpoint:
  class_path: lightning_cosmos.callbacks.Checkpointer
  init_args:
    every_n: 2
    keep: 3
    dirpath: null
    fallback_dir: null
    timeout: 120.0
wandb: null
log_level: INFO
ckpt_path: null
