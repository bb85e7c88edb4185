"""Sampling a checkpoint, grading its answers and counting them."""
