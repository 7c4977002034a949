# Supervised fine-tuning: the mean cross-entropy over a step's supervised tokens.
type: sft
