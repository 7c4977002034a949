"""Describes DINOv2's vision encoder."""
