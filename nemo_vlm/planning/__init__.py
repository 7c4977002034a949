"""Arithmetic about a run, free of torch: shapes, costs, pipeline stages and memory."""
