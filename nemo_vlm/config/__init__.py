"""The typed schema of every setting, its checks, and user-facing errors."""
