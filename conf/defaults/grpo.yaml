# What objective=grpo changes in config.yaml.
optim:
  lr: 1.0e-6
checkpoint:
  keep_best: val/reward
