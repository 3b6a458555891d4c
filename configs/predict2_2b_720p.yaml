# Fine-tune all of Predict2-2B at its own 720p; two 80 GB GPUs share each clip
context_parallel: 2
trainer:
  default_root_dir: runs/predict2_2b_720p
  accelerator: gpu
  devices: auto
  precision: bf16-mixed
  max_steps: 2000
model:
  pretrained: nvidia/Cosmos-Predict2-2B-Video2World # the encoders come from here too
  objective:
    class_path: lightning_cosmos.diffusion.EDM
    init_args:
      sample_as: pretrained # its makers' guidance and negative prompt
      scaling: rectified_flow
      sigma_data: 1.0
      p_mean: 0.0
      p_std: 1.0
      high_sigma_strategy: log_uniform
      sigma_min: 0.002
      sigma_max: 80.0
  tokenizer:
    class_path: lightning_cosmos.networks.WanTokenizer
  text_encoder:
    class_path: lightning_cosmos.networks.T5TextEncoder
    init_args: {dtype: bfloat16}
  conditioning: {frame_dropout: 0.0}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 4.315837287515549e-05, betas: [0.9, 0.99], weight_decay: 0.1} # 2^-14.5
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
    init_args: {warm_up_steps: 100}
  compile: true
  activation_checkpointing: auto
  val_noise_levels: 4
data:
  num_frames: 93
  fps: 16
  height: 704
  width: 1280
  batch_size: 1
  num_workers: 4
  val_seed: 0
validation: {every_n: 500, on_start: true}
preview: {every_n: 500, on_start: true, num_samples: 1, steps: null, guidance: null, fps: 16}
checkpoint: {every_n: 500}
