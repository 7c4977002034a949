"""Trains any of transformers' vision-language models behind the model interface."""
