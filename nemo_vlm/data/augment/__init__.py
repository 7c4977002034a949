"""Implements `data.augment`: random changes to the training images, which boxes follow."""
