from .fitting import fit as fit
from .screening.screener import screen as screen
from .settings import FitSettings as FitSettings
