"""Builds `report.html`, a self-contained page of one run's results or of several runs overlaid."""
