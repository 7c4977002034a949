"""Describes CLIP's vision encoder."""
