"""The run folder: who owns it, what it records, and what a restart must share with it."""
