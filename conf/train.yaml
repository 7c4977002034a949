# The groups of a command that takes a training run's overrides. config.yaml has the settings.
defaults:
  - model: perceiver_tiny
  - peft: none
  - logger: wandb
  - _self_
  - experiment: null
