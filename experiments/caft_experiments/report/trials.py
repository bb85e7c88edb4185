"""What a tuned study tried, as its report gives it."""

from typing import Any

from caft_experiments.study.folder import StudyFolder


def read_trials(folder: StudyFolder) -> dict[str, Any] | None:
    """`given_up` names the trials that were begun and then taken out of the sweeps, since they were tries too."""
    record = folder.tuning()
    if record is None:
        return None
    declared = record["settings"]["tuning"]
    listed = {candidate["name"] for arm in record["arms"].values() for candidate in arm["tried"]}
    begun = {path.name.rpartition("-seed")[0] for path in folder.trials.path.glob("runs/*-seed*")}
    return {
        "seeds": declared["seeds"],
        "rule": declared["rule"],
        "arms": record["arms"],
        "given_up": sorted(begun - listed),
    }
