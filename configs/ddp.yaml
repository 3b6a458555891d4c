# Overlay: a copy of the model on every device
trainer:
  devices: auto
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    dict_kwargs: {gradient_as_bucket_view: true}
