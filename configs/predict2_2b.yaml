# Predict2-2B from scratch on one GPU; needs --data.root
trainer:
  default_root_dir: runs/predict2_2b
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 40000
  accumulate_grad_batches: 5
model:
  net:
    class_path: lightning_cosmos.networks.CosmosDiT
    init_args: {meta_init: true} # the other defaults are this model
  objective:
    class_path: lightning_cosmos.diffusion.EDM
    init_args: # NVIDIA's pre-training; to fine-tune a released model, use predict2_2b_full
      scaling: rectified_flow
      sigma_data: 1.0
      p_mean: 1.3862943611198906 # ln 4
      p_std: 1.2
      high_sigma_strategy: log_uniform
      sigma_min: 0.01
      sigma_max: 200.0
  tokenizer:
    class_path: lightning_cosmos.networks.WanTokenizer
    init_args: {source: nvidia/Cosmos-Predict2-2B-Video2World}
  text_encoder:
    class_path: lightning_cosmos.networks.T5TextEncoder
    init_args: {source: nvidia/Cosmos-Predict2-2B-Video2World, dtype: bfloat16}
  conditioning: {frame_dropout: 0.0}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 4.315837287515549e-05, betas: [0.9, 0.99], weight_decay: 0.1} # 2^-14.5
  scheduler:
    class_path: lightning_cosmos.modules.LambdaLinear
  compile: true
  cuda_graphs: true
  activation_checkpointing: false
data: # latents of 9 x 28 x 28; this batch fills 80 GB, so train from a --data.cache
  num_frames: 33
  height: 224
  width: 224
  batch_size: 6
  num_workers: 4
