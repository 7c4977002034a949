"""Process groups, and how rows and weights are shared among their ranks."""
