# Overlay: each file trains near its own shape, and a short clip at its own length
data:
  buckets: auto # shapes from 9:21 to 21:9, none with more pixels than height x width
  bucket_frames: auto # every length that the model takes, up to num_frames
