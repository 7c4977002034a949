"""What each model family means, free of torch: its config.json, weight names and media rules."""
