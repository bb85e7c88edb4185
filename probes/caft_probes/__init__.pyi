from .fitting import fit as fit
from .screening.screener import screen as screen
from .settings import FitSettings as FitSettings
from .texts.fitting import from_pairs as from_pairs
from .texts.fitting import random_control as random_control
from .texts.latents import rank_latents as rank_latents
