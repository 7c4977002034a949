# The groups of a command that takes a finished model. config.yaml has the settings.
defaults:
  - model: auto
  - peft: none
  - logger: none
  - _self_
  - experiment: null
