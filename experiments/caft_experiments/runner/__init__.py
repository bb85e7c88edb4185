"""Carrying a study out: checking it, making its directions, and training and evaluating its runs."""
