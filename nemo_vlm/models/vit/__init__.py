"""Describes the original Vision Transformer."""
