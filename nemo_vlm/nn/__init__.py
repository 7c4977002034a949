"""Holds the layers that every part of a model is made of."""
