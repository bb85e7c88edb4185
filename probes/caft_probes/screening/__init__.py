"""Trying directions on a model before any RL."""
