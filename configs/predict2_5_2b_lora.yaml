# Fine-tune Predict2.5-2B with LoRA
trainer:
  default_root_dir: runs/predict2_5_2b_lora
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 2000
model:
  pretrained: nvidia/Cosmos-Predict2.5-2B@diffusers/base/post-trained # the encoders come from here too
  lora: {rank: 32}
  objective:
    class_path: lightning_cosmos.diffusion.RectifiedFlow
    init_args:
      sample_as: pretrained # its makers' sampler, guidance and negative prompt
      conditional_frame_timestep: 0.1 # the pre-trained and the 14B models take -1
  tokenizer:
    class_path: lightning_cosmos.networks.WanTokenizer
  text_encoder:
    class_path: lightning_cosmos.networks.Reason1TextEncoder
    init_args: {dtype: bfloat16}
  conditioning: {frame_probabilities: [0.5, 0.25, 0.25], frame_dropout: 0.0}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 3.0e-5, betas: [0.9, 0.999], weight_decay: 0.001}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
    init_args: {warm_up_steps: 100}
  compile: true
  activation_checkpointing: auto
  val_noise_levels: 4
data:
  num_frames: 93
  fps: 16
  height: 432 # less than the 704 x 1280 that the model was trained at, to save memory and time
  width: 768
  batch_size: 1
  num_workers: 4
  val_seed: 0
validation: {every_n: 500, on_start: true}
preview: {every_n: 500, on_start: true, num_samples: 1, steps: null, guidance: null, fps: 16}
checkpoint: {every_n: 500}
