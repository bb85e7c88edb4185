"""Remove a learned direction from the residual stream, in training and at inference."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, so that torch loads only if it is needed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
