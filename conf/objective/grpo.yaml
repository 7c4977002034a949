# Samples several answers to each prompt, and moves towards those with the higher rewards.
type: grpo
