# @package _global_
# GRPO with the zoom tool: the model learns to look before it answers. Start from experiment=zoom_sft.
#   python train.py experiment=zoom_grpo model.pretrained=runs/zoom_sft \
#       data.train=tiny_digits/train.jsonl data.val=tiny_digits/val.jsonl
defaults:
  - override /model: auto

objective:
  type: grpo
  tools: [zoom]
  max_tool_calling_iterations: 1
  max_completion_length: 120
data:
  global_batch_size: 8
  num_workers: 0
trainer:
  max_steps: 40
  val_generate_samples: 0
optim:
  lr: 3.0e-4
