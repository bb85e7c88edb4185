"""Hide TRL from verl, whose stock engine would import a class that TRL no longer has."""

import sys

sys.modules["trl"] = None
