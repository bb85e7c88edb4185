"""Sampling and serving on stock vLLM, with the removal inside its workers."""
