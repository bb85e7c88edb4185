"""Problems and their grading: the coding environment with its loophole, or one of the user's own."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, so that the sandbox loads only if it is needed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
