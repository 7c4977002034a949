"""nemo-vlm-check-data: every sample, read as training would read it."""
