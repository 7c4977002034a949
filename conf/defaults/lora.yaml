# What peft=lora changes in config.yaml.
optim:
  lr: 1.0e-4
