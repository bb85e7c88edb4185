"""Whole studies: source, directions, arms over seeds, evaluation and the report."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, so that torch loads only if it is needed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
