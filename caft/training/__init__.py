"""GRPO over any engine. `grpo.py` is the loop, and nothing in this folder imports an engine."""
