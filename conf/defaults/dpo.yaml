# What objective=dpo changes in config.yaml.
optim:
  lr: 1.0e-6
