"""Implements nemo-vlm-check-data, which reads every sample as training would."""
