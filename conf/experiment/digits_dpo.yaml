# @package _global_
# DPO on the digits, each against a wrong one. It goes on from a short supervised run:
#   python train.py trainer.max_steps=80 run_dir=runs/brief
#   python train.py experiment=digits_dpo model.pretrained=runs/brief
defaults:
  - override /model: auto

objective:
  type: dpo
  beta: 0.5
  sft_weight: 0.0
data:
  global_batch_size: 32
  num_workers: 0
trainer:
  max_steps: 200
  val_check_interval: 100
  val_generate_samples: 360
optim:
  lr: 3.0e-4
