"""A removal as the settings of someone else's job name it."""

from caft.direction import Direction
from caft.removal.positions import Scope
from caft.removal.spec import Mode, RemovalSpec
from caft.schema import Settings


class Choice(Settings):
    direction: str
    """It is a direction's file, as `Direction.load` takes it."""
    strength: float = 1.0
    scope: Scope = "response"
    mode: Mode = "remove"

    def load(self) -> RemovalSpec:
        return RemovalSpec(Direction.load(self.direction), self.strength, self.scope, self.mode)
