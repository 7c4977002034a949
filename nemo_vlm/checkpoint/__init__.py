"""Saving, finding, loading and keeping checkpoints."""
