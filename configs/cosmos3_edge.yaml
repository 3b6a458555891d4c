# Fine-tune all of Cosmos 3 Edge's generator on one 80 GB GPU
trainer:
  default_root_dir: runs/cosmos3_edge
  accelerator: gpu
  precision: bf16-mixed
  max_steps: 500
  accumulate_grad_batches: 8 # NVIDIA's rate is for about 280 clips a step
model:
  pretrained: nvidia/Cosmos3-Edge # the text tower and the VAE come from here too
  objective:
    class_path: lightning_cosmos.diffusion.Cosmos3Flow
    init_args: {loss_scale: 10.0}
  tokenizer:
    class_path: lightning_cosmos.networks.Wan22Tokenizer
    init_args: {dtype: bfloat16}
  text_encoder:
    class_path: lightning_cosmos.networks.Cosmos3TextEncoder
    init_args: {dtype: bfloat16}
  conditioning: {frame_probabilities: [0.7, 0.2, 0.1], frame_dropout: 0.0, text_dropout: 0.1}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-4, betas: [0.9, 0.95], eps: 1.0e-6, weight_decay: 0.0}
  scheduler:
    class_path: lightning_cosmos.modules.LambdaCosine
    init_args: {warm_up_steps: 50, cycle_lengths: 1000, f_min: 0.0}
  compile: true
  cuda_graphs: true # clips this small leave the GPU waiting for the host
  activation_checkpointing: auto
  val_noise_levels: 4
data:
  num_frames: 93
  height: 256 # --data.buckets cosmos3-256 adds the other shapes of this tier
  width: 256
  batch_size: 4
  num_workers: 4
  val_seed: 0
grad_clip: {clip_norm: 0.1}
validation: {every_n: 100, on_start: true}
preview: {every_n: 100, on_start: true, num_samples: 1, steps: null, guidance: null, fps: 24}
checkpoint: {every_n: 100}
