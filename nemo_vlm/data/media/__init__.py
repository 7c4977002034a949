"""Finds image and video files, reads their headers and decodes them."""
