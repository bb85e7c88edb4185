"""Directions from a user's texts. Training may follow, so nothing here imports nnsight, which would change torch."""
