# Overlay: FP8 matrix multiplications on an H100 or newer
trainer:
  precision: bf16-mixed
model:
  fp8: true
  compile: true
