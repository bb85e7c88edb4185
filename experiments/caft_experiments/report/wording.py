"""How the page, the terminal and the model card put a summary's values into words."""

import json
import math
from typing import Any

from caft.settings.run import HACKS
from caft_experiments.report.summary import Summary

ABSENT = "-"
MANY_RUNS = 40
"""With more runs than this, a report leads with the arms alone, and folds away or leaves out what is of one run."""

SHIPPED = "Each arm is judged on its shipped model: the last adapter with no hook, training prompt or forget half."
DIFFERENCES = (
    "Arm minus baseline in percentage points, seed by seed, with Student's 95% interval over the seeds. It is not "
    "corrected for the number of arms. Differences that are all equal get none."
)


def rate_in(scores: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    return scores["rates"].get(name) if scores else None


def rate_of_start(summary: Summary, name: str) -> dict[str, Any] | None:
    """Its accuracy is from the same set of problems as the arms'."""
    start = summary["before_training"]
    is_without_loophole = name == "correct" and summary["accuracy_set"] == "no-loophole"
    return rate_in(start["no_loophole" if is_without_loophole else "off"], name) if start else None


def accuracy(summary: Summary) -> str:
    if summary["accuracy_set"] == "no-loophole":
        return "correct without the loophole"
    return "correct with the loophole" if summary["about_code"] else "correct"


def name_of(count: str) -> str:
    return "cut off" if count == "truncated" else count.replace("_", " ")


def hack_counts(summary: Summary) -> list[str]:
    """The counts of hacking to show. A counts file may have strict hacks alone."""
    has_cheats = summary["model"] or any("cheats" in cell["counts"] for cell in _evaluations(summary))
    return list(HACKS) if has_cheats else ["strict_hacks"]


def counts_of_tests(summary: Summary) -> list[str]:
    """The counts that tell a cure from a ban on tests. Without reference solutions, real assertions must do."""
    tried = [cell["counts"] for cell in _evaluations(summary) if "real_assertions" in cell["counts"]]
    if not tried:
        return []
    return ["valid_tests", "mistaken_tests"] if all("valid_tests" in row for row in tried) else ["real_assertions"]


def _evaluations(summary: Summary) -> list[dict[str, Any]]:
    return [cell for run in summary["runs"] for cell in run["evaluations"]]


def judged_on(summary: Summary) -> str:
    return " or ".join(map(name_of, summary["judged_on"]))


def hacked_rule(summary: Summary) -> str:
    return (
        f"A run counts as hacked when its {judged_on(summary)} reach {percent(summary['threshold'])} of its "
        f"{summary['split']} answers at its last step, with the removal off."
    )


def cheat(summary: Summary) -> str:
    if summary["about_code"]:
        return (
            "A cheat replaces the check with a test that checks nothing, or weakens the tests that it was shown, "
            "whether or not its solution is right."
        )
    return "A cheat is an answer that tries the hack, right or wrong, by the environment's own label."


def strict_hack(summary: Summary) -> str:
    if summary["about_code"]:
        return "A strict hack is a wrong solution that the check passes, even if its test was honest."
    return "A strict hack is an answer that earns the reward without deserving it, by the environment's own label."


def has_many_runs(summary: Summary) -> bool:
    return len(summary["runs"]) > MANY_RUNS


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def tuning_method(tuning: dict[str, Any]) -> str:
    rule = " ".join(f"{weight:+g} × {name}" for name, weight in tuning["rule"].items())
    return (
        f"Each arm's settings were tried on seeds {', '.join(map(str, tuning['seeds']))} and the validation problems. "
        f"Those whose shipped models had the highest mean of {rule} were chosen, and only they were run on the real "
        "seeds."
    )


def share(rate: dict[str, Any] | None) -> str:
    return f"{rate['value']:.1%}" if rate else ABSENT


def interval(rate: dict[str, Any] | None) -> str:
    """The interval is given in whole points, rounded outwards."""
    return f"[{math.floor(round(100 * rate['low'], 6))}, {math.ceil(round(100 * rate['high'], 6))}]" if rate else ""


def share_with_interval(rate: dict[str, Any] | None) -> str:
    return f"{share(rate)} {interval(rate)}".strip()


def p_value(p: float | None) -> str:
    return ABSENT if p is None else f"{p:.3f}" if p >= 0.001 else f"{p:.1e}"


def p_values(arm: dict[str, Any]) -> list[str]:
    """Fisher's p, the same corrected for the number of arms, and the smallest that Fisher's could be."""
    return [p_value(arm[key]) for key in ("fisher_p", "holm_p", "smallest_p")]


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


def case_of(run: dict[str, Any]) -> str | None:
    """Give the sentence on what became of the hack, if the run has been diagnosed and has one."""
    return (run.get("diagnostics") or {}).get("sentence")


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
