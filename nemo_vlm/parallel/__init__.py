"""Sets up process groups, and shards rows and weights among their ranks."""
