"""Turns users' files into conversations, then tokens and patches, then steps and packs."""
