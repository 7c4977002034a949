"""Saves, finds, loads and prunes checkpoints."""
