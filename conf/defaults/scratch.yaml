# What a model with no pretrained weights changes in config.yaml.
optim:
  lr: 1.0e-3
