"""Ranking an SAE's latents by their part in a fine-tuning. Nothing here imports nnsight, which would change torch."""
