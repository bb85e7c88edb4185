from .vectors import Direction as Direction
