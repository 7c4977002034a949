# @package _global_
# A few small steps, with decoding in the training process. Lay it over a recipe with
# experiment=[NAME,debug].
defaults:
  - override /logger: none

data:
  global_batch_size: 4
  num_workers: 0
trainer:
  max_steps: 3
  val_generate_samples: 4
  deterministic: true
checkpoint:
  export: false
