# A world model of your own robot from Predict2.5-2B, with NVIDIA's recipe; needs --data.root and an 80 GB GPU
trainer:
  default_root_dir: runs/action_2b
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 20000
  accumulate_grad_batches: 4
model:
  class_path: lightning_cosmos.modules.ActionModule
  init_args:
    pretrained: nvidia/Cosmos-Predict2.5-2B@diffusers/base/pre-trained # the encoders come from here too
    objective:
      class_path: lightning_cosmos.diffusion.RectifiedFlow
      init_args:
        sample_as: pretrained
        guidance: 0.0 # it steers by the caption, which is empty
    tokenizer:
      class_path: lightning_cosmos.networks.WanTokenizer
      init_args: {dtype: bfloat16}
    text_encoder:
      class_path: lightning_cosmos.networks.Reason1TextEncoder
      init_args: {dtype: bfloat16}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 3.2e-4, betas: [0.9, 0.999], weight_decay: 0.1}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args: {warm_up_steps: 1000, cycle_lengths: 20000, f_min: 0.1}
    compile: true
    activation_checkpointing: auto
    val_noise_levels: 4
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    chunk_size: 12
    height: 256
    width: 320
    batch_size: 8
    num_workers: 8
    val_seed: 0
validation: {every_n: 1000, on_start: true}
evaluation: {every_n: 2000, samples: 4, rollout_frames: 36, features: null}
checkpoint: {every_n: 1000}
