"""Describes each model family without torch: its config.json, weight names and media rules."""
