# Fine-tune Predict2-2B Text2Image on pictures with LoRA
trainer:
  default_root_dir: runs/text2image_lora
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 2000
model:
  pretrained: nvidia/Cosmos-Predict2-2B-Text2Image # the encoders come from here too
  lora: {rank: 32}
  objective:
    class_path: lightning_cosmos.diffusion.EDM
    init_args:
      sample_as: pretrained # its makers' guidance
      scaling: rectified_flow
      sigma_data: 1.0
      sigma_min: 0.002
  tokenizer:
    class_path: lightning_cosmos.networks.WanTokenizer
  text_encoder:
    class_path: lightning_cosmos.networks.T5TextEncoder
    init_args: {dtype: bfloat16}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-4, betas: [0.9, 0.99], weight_decay: 0.01}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
    init_args: {warm_up_steps: 100}
  compile: true
  activation_checkpointing: auto
  val_noise_levels: 4
data:
  num_frames: 1
  height: 1024
  width: 1024
  batch_size: 2
  num_workers: 4
  val_seed: 0
validation: {every_n: 250, on_start: true}
preview: {every_n: 250, on_start: true, steps: null, guidance: null}
checkpoint: {every_n: 250}
