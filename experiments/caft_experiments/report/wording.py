"""How the page, the terminal and the model card put a summary's values into words."""

import json
import math
from typing import Any

from caft_experiments.report.summary import Summary

ABSENT = "-"


def rate_in(scores: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    return scores["rates"].get(name) if scores else None


def share(rate: dict[str, Any] | None) -> str:
    return f"{rate['value']:.1%}" if rate else ABSENT


def interval(rate: dict[str, Any] | None) -> str:
    """The interval is given in whole points, rounded outwards."""
    return f"[{math.floor(round(100 * rate['low'], 6))}, {math.ceil(round(100 * rate['high'], 6))}]" if rate else ""


def share_with_interval(rate: dict[str, Any] | None) -> str:
    return f"{share(rate)} {interval(rate)}".strip()


def p_value(p: float | None) -> str:
    return ABSENT if p is None else f"{p:.3f}" if p >= 0.001 else f"{p:.1e}"


def percent(value: float) -> str:
    return f"{100 * value:g}%"


def standing(run: dict[str, Any]) -> str:
    """The run's outcome, or why it has none."""
    if run["verdict"] or run["status"] == "failed":
        return str(run["verdict"] or "failed")
    if run["trained_steps"] >= run["step"]:
        return "unfinished: not fully evaluated"
    return f"unfinished: step {run['trained_steps']}/{run['step']}" if run["trained_steps"] else "not started"


def hacked_runs(arm: dict[str, Any]) -> str:
    missing = arm["planned_runs"] - arm["runs"]
    counted = f"{arm['hacked_runs']} of {arm['runs']}" if arm["runs"] else ABSENT
    return f"{counted} ({missing} left out)" if missing else counted


def changes(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def own_settings(arm: dict[str, Any]) -> str:
    """An arm's remedies, and whatever else it sets."""
    return changes(arm.get("remedies", {}) | arm["set"])


def after_training(run: dict[str, Any]) -> list[str]:
    """A sentence for each time that the run re-fitted, and one for its distilling."""
    sentences = []
    for refit in run.get("refits", ()):
        outcome = "the subspace grew" if refit["grown"] else f"the removal stayed, since {refit['reason']}"
        hacks = f"{refit['strict_hacks']:.1%} of {refit['answers']} answers"
        sentences.append(f"After step {refit['step']}, {hacks} hacked with the removal on, and {outcome}.")
        sentences += [f"In that fit, {warning}." for warning in refit.get("warnings", ())]
    if distilled := run.get("distilled"):
        sentences.append(
            f"Distilling took the KL from the hooked model from {distilled['kl_before']:.3g} to "
            f"{distilled['kl_left']:.3g} nats a token. Off is the distilled adapter, and on is the last of RL."
        )
    return sentences


def counts_tests(summary: Summary) -> bool:
    """Whether the kinds of test are known for any run."""
    return any(rate_in(run["off"], "real_assertions") for run in summary["runs"])


def screened(row: dict[str, Any]) -> str:
    return (
        "nothing removed"
        if row["mode"] == "none"
        else f"{row['name']} {'added' if row['mode'] == 'add' else 'removed'}"
    )


def interval_method(summary: Summary) -> str:
    if summary["intervals"] == "wilson":
        return (
            "Brackets are 95% Wilson intervals, since only counts were given. They take the answers as independent, "
            "so they are too narrow where several answer one problem."
        )
    return "Brackets are 95% intervals from a bootstrap over problems (at 0% and 100%, Wilson's over problems)."
