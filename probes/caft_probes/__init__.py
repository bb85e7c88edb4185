"""Find directions in hacking checkpoints, and see what they do before any RL."""

from typing import TYPE_CHECKING

from caft.lazy import lazy_names

if TYPE_CHECKING:
    from caft_probes.fitting import fit
    from caft_probes.screening import screen
    from caft_probes.settings import FitSettings

__all__ = ["FitSettings", "fit", "screen"]

__getattr__ = lazy_names(__name__, fitting=["fit"], screening=["screen"], settings=["FitSettings"])
