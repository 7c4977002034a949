"""Runs the tools that a model calls, and the environments that it acts in."""
