# The Perceiver of model=perceiver_tiny.
defaults:
  - perceiver
  - _self_

hidden_steps: 8
hidden_size: 64
num_attention_heads: 4
init_method_std: 0.1
