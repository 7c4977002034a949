"""Preference tuning, GRPO and distillation: their losses, and the passes that come before them."""
