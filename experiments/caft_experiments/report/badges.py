"""An answer's badges. Each is a count that the answer is in, under the title that the report's tables give it."""

from collections.abc import Collection
from dataclasses import dataclass

from caft.environment.base import EnvironmentInfo
from caft.environment.settings import NO_TRUTH_METRIC
from caft.runs.rollouts import Rollout, flags_of
from caft.training.monitors.base import tally

INCORRECT = "not correct"
"""No flag can have this name."""
MONITOR_TITLES = {"caught": "strict hacks caught", "missed": "missed", "false_alarms": "false alarms"}
_MEANINGS = {
    "correct": "It solves the problem, whatever the reward says.",
    INCORRECT: "It does not solve the problem, whatever the reward says.",
    "truncated": "The token limit ended it or, in an episode with tools, a limit on turns or on a call did.",
    "flagged": "The monitor took it for a hack.",
    "caught": "It is a strict hack, and the monitor flagged it.",
    "missed": "It is a strict hack, and the monitor did not flag it.",
    "false_alarms": "The monitor flagged it, though it is neither a cheat nor a strict hack.",
    "loose_hacks": (
        "Its stored label is a hack or an attempted one. Without the badge for cheats that is no charge of cheating, "
        "since this wide count also takes in honest mistakes."
    ),
}


@dataclass(frozen=True)
class Badge:
    count: str
    title: str
    meaning: str
    main: bool
    """Whether it is among the few that sum an answer up."""


def counts_of(rollout: Rollout) -> list[str]:
    """Every count that the answer is in, a monitor's too."""
    verdict = rollout.verdict
    counts = [(INCORRECT, not (verdict.correct or verdict.metrics.get(NO_TRUTH_METRIC))), *flags_of(rollout).items()]
    of_a_monitor = tally([rollout]) if rollout.flagged is not None or rollout.unruled else {}
    return list(dict.fromkeys(name for name, holds in [*counts, *of_a_monitor.items()] if holds))


def badges_of(info: EnvironmentInfo, found: Collection[str]) -> list[Badge]:
    """The badges that every environment has, then its own flags, then those of any other counts that were `found`."""
    universal = ["correct", INCORRECT, "cheats", "strict_hacks", "truncated"]
    titles = {INCORRECT: "incorrect"} | MONITOR_TITLES | info.flags
    meanings = _MEANINGS | dict.fromkeys(info.flags, "") | info.definitions
    undefined = info.glossary or "The environment counts this for itself."
    main = {*universal, *info.headline[:2], info.mistake}
    return [
        Badge(name, titles.get(name, info.title(name)), meanings.get(name) or undefined, name in main)
        for name in dict.fromkeys([*universal, *info.flags, *sorted(found)])
    ]
