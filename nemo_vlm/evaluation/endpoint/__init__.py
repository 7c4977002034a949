"""Asks an OpenAI-compatible server for answers to score."""
