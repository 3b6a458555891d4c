# A policy for your own robot, by LoRA on Predict2-2B; needs --data.root
trainer:
  default_root_dir: runs/policy_2b_lora
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 10000
  accumulate_grad_batches: 8
model:
  class_path: lightning_cosmos.modules.PolicyModule
  init_args:
    pretrained: nvidia/Cosmos-Predict2-2B-Video2World # the encoders come from here too
    lora: {rank: 32}
    tokenizer:
      class_path: lightning_cosmos.networks.WanTokenizer
      init_args: {dtype: bfloat16}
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
  class_path: lightning_cosmos.data.EpisodeDataModule
  init_args:
    chunk_size: 16
    height: 224
    width: 224
    batch_size: 4
    num_workers: 8
    val_seed: 0
validation: {on_start: true}
ema: null
