# What peft=lora changes in dpo.yaml and grpo.yaml.
optim:
  lr: 1.0e-5
