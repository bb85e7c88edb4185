"""Monitors, which flag answers in training with only what a developer could know."""
