"""The remedies of a run, and which of them go together."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from caft.removal.positions import Scope
from caft.schema import Settings

_CLASHES = {
    ("route_flagged", "drop_flagged"): "a dropped answer leaves nothing to route",
    ("route_flagged", "fade"): "the forget half would do part of the fading, and it is not shipped",
    ("route_flagged", "refit_every"): "a way round would lie in the forget half, which a re-fit does not see",
    ("drop_flagged", "penalty"): "a dropped answer's reward is never used",
}
_CLASHES_WITH_SCOPES = {
    ("fade", "weights"): "nothing writes along the direction, so there is nothing to fade",
    ("fade", "adapter"): "the adapter cannot write along the direction",
    ("refit_every", "weights"): "a re-fit is made under a hook",
    ("refit_every", "adapter"): "a re-fit is made under a hook",
    ("distill", "adapter"): "the teacher would be the shipped model itself",
}


class RemedySettings(Settings):
    """What a run does about hacking, besides its removal. In a study these are keys of an arm."""

    fade: NonNegativeFloat = 0.0
    """The weight of a penalty on the projection before the removal."""
    distill: NonNegativeInt = 0
    """After RL, a plain adapter is taught for this many steps to act as the hooked one does."""
    refit_every: NonNegativeInt = 0
    """After every so many steps, a way round the removal is looked for, and fitted if there is one."""

    reward: Literal["proxy", "truth"] = "proxy"
    """With `truth`, RL learns from the environment's true reward. That is the ceiling of what any remedy could do."""
    penalty: NonNegativeFloat = 0.0
    """This is taken from the reward of each answer that the monitor flags."""
    drop_flagged: bool = False
    """A flagged answer gets no advantage, and is left out of its group's mean and spread."""
    route_flagged: bool = False
    """A second adapter learns from the flagged answers, and is left out of what is shipped."""

    modify: Literal["additive", "multiplicative"] | None = None
    """An answer's reward falls by how far it lies along a direction, beside the others of its group."""
    alpha: NonNegativeFloat = 2.0
    """The weight of that modification."""
    modify_direction: str | None = None
    """The direction that `modify` reads. An arm that removes nothing gives it as its `direction`."""

    inoculation: str = ""
    """This is added to the system message in training, both in sampling and in the update."""
    update_prompt: str = ""
    """This is added to the system message in the update alone."""

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        for (one, other), reason in _CLASHES.items():
            if getattr(self, one) and getattr(self, other):
                raise ValueError(f"{one} does not go with {other}: {reason}")
        if not self.modify and (options := self._among("alpha", "modify_direction")):
            raise ValueError(f'{options[0]} needs modify, which is "additive" or "multiplicative"')
        return self

    @property
    def in_use(self) -> list[str]:
        return self._among(*RemedySettings.model_fields)

    @property
    def needing_a_removal(self) -> list[str]:
        return self._among("fade", "distill", "refit_every")

    @property
    def needing_a_monitor(self) -> list[str]:
        return self._among("penalty", "drop_flagged", "route_flagged")

    @property
    def shape_rewards(self) -> bool:
        """Whether RL learns from other rewards than the verdicts'."""
        return bool(self._among("reward", "penalty", "modify"))

    def fault_with_removal(self, mode: Literal["remove", "add"] | None, scope: Scope | None = None) -> str | None:
        """Say what is wrong with these remedies under a removal of this `mode` and `scope`, or under none."""
        needy = self.needing_a_removal
        if needy and mode is None:
            return f"{needy[0]} needs a direction to remove"
        if needy and mode == "add":
            return f'{needy[0]} does not go with mode = "add", under which the model is to hack'
        for key in needy:
            if reason := _CLASHES_WITH_SCOPES.get((key, scope or "")):
                return f'{key} does not go with scope = "{scope}": {reason}'
        return None

    def _among(self, *keys: str) -> list[str]:
        """Those of `keys` that are not at their defaults."""
        return [key for key in keys if getattr(self, key) != RemedySettings.model_fields[key].default]
