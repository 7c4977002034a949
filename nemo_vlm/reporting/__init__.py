"""What a run reports: to the terminal, to its JSON Lines files and to a logger."""
