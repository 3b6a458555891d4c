# Cosmos Policy on RoboCasa, from Predict2-2B; needs --data.root
trainer:
  default_root_dir: runs/policy_2b_robocasa
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 45000
  accumulate_grad_batches: 20 # on 8 GPUs, NVIDIA's global batch of 800
model:
  class_path: lightning_cosmos.modules.PolicyModule
  init_args:
    pretrained: nvidia/Cosmos-Predict2-2B-Video2World # the encoders come from here too
    tokenizer:
      class_path: lightning_cosmos.networks.WanTokenizer
      init_args: {dtype: bfloat16}
    text_encoder:
      class_path: lightning_cosmos.networks.T5TextEncoder
      init_args: {dtype: bfloat16}
    jpeg_quality: 95
    execute_steps: 16
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-4, betas: [0.9, 0.99], weight_decay: 0.1}
    scheduler:
      class_path: lightning_cosmos.modules.LambdaLinear
      init_args:
        cycle_lengths: [30000, 1.0e+14]
        warm_up_steps: [1000, 0]
        f_start: [1.0e-6, 0.06]
        f_max: [1.0, 0.06]
        f_min: [0.3, 0.06]
    compile: true
    activation_checkpointing: auto
data:
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    chunk_size: 32
    height: 224
    width: 224
    batch_size: 5
    num_workers: 8
ema: null
