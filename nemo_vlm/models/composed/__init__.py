"""Describes a composed model as transformers loads it, and holds the code that ships with it."""
