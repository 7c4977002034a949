"""Reports a run's progress to the terminal, to its JSON Lines files and to a logger."""
