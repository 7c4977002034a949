"""Manages the run folder: its lock, its records, and the checks on a restart."""
