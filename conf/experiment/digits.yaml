# @package _global_
# Read handwritten digits. A model with no pretrained weights and no data.train gets these
# settings without asking.
data:
  global_batch_size: 32
  num_workers: 0  # the images are 8 by 8 pixels: a worker would cost more than it saves
trainer:
  max_steps: 300
  val_check_interval: 100
  val_generate_samples: 360  # the whole held-out fifth
optim:
  lr: 2.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 30
