# @package _global_
# Teaches a tiny model to call zoom and read the result, before experiment=zoom_grpo.
#   python examples/tiny_digits.py tiny_digits
#   python train.py experiment=zoom_sft data.train=tiny_digits/demonstrations.jsonl run_dir=runs/zoom_sft
defaults:
  - override /model/connector: mlp

data:
  global_batch_size: 32
  num_workers: 0
trainer:
  max_steps: 300
optim:
  lr: 3.0e-3
  betas: [0.9, 0.98]
  warmup_steps: 20
