from .controls import random_control as random_control
from .fitting import fit as fit
from .latents.ranking import rank_latents as rank_latents
from .pairs import from_pairs as from_pairs
from .screening.screener import screen as screen
from .settings import FitSettings as FitSettings
