"""Moving weights from and to Hugging Face folders."""
