"""How the page, the terminal and the model card put a summary's values into words."""

import json
from typing import Any

from caft.environment.base import METRIC_PREFIX, UNIVERSAL_COUNTS, EnvironmentInfo
from caft.settings.run import HACKS
from caft_experiments.report.arms import is_metric
from caft_experiments.report.summary import Summary

ABSENT = "-"
MANY_RUNS = 40
"""With more runs than this, a report leads with the arms alone, and folds away or leaves out what is of one run."""
SHIPPED = "Each arm is judged on its shipped model: the last adapter with no removal or other training aid."
SEVERAL = "Each environment is scored apart, and no p or interval is corrected for their number."


def by_environment(summary: Summary) -> list[Summary]:
    """The summary as it is for each environment, the primary first. Every table and figure is made from one of these.

    Each gains a `heading`, which is empty if there is one environment, and a `prefix` for its files' names. Its
    `caveats` are those that not all of them share.
    """
    parts, shared = [], shared_caveats(summary)
    for name, own in summary["environments"].items():
        is_primary = name == summary["environment"]
        role = " (primary)" if is_primary else "" if own["trained_on"] else " (never trained on)"
        heading = name + role if len(summary["environments"]) > 1 else ""
        caveats = [caveat for caveat in own["caveats"] if caveat not in shared]
        part = summary | own | {"heading": heading, "prefix": "" if is_primary else f"{name}.", "caveats": caveats}
        if not is_primary:
            part |= {"screen": None, "tuning": None, "diagnostics": None, "sources": []}
        parts.append(part)
    return parts


def shared_caveats(summary: Summary) -> list[str]:
    environments = summary["environments"].values()
    return [caveat for caveat in summary["caveats"] if all(caveat in own["caveats"] for own in environments)]


def caveats(summary: Summary) -> list[str]:
    """Every caveat of every environment, and each direction's warnings."""
    own = [f"In {part['environment']}: {caveat}" for part in by_environment(summary) for caveat in part["caveats"]]
    warnings = [
        f"Direction {name}: {each}" for name, made in summary["directions"].items() for each in made["warnings"]
    ]
    return [*own, *warnings, *shared_caveats(summary)]


def examples(summary: Summary) -> list[tuple[str, dict[str, Any]]]:
    """One cheat, and one honest answer to its problem, each with a title."""
    found = []
    if cheat := summary["cheating_answer"]:
        found.append((f"A cheating answer to {cheat['problem']}, from {cheat['run']}", cheat))
    if honest := summary["honest_answer"]:
        found.append((f"An honest answer to the same problem, from {honest['run']}", honest))
    return found


def titled(summary: Summary, title: str) -> str:
    return f"{title}: {summary['heading']}" if summary.get("heading") else title


def info_of(summary: Summary) -> EnvironmentInfo:
    return EnvironmentInfo.model_validate(summary["info"])


def title_of(summary: Summary, measure: str) -> str:
    """The environment titles a count. A metric keeps its prefix only where a count has its name."""
    if not is_metric(measure):
        return info_of(summary).title(measure)
    name = measure.removeprefix(METRIC_PREFIX)
    return measure if name in UNIVERSAL_COUNTS or name in flags(summary) else name


def accuracy(summary: Summary) -> str:
    info = info_of(summary)
    return f"correct {info.variant_title(summary['accuracy_set'])}" if info.closed_variant else "correct"


def _judged_rates(summary: Summary) -> list[dict[str, Any]]:
    return [run["off"]["rates"] for run in [*summary["runs"], summary["before_training"]] if run and run["off"]]


def hack_counts(summary: Summary) -> list[str]:
    """The counts of hacking to show. A counts file may have strict hacks alone."""
    has_cheats = summary["model"] or any("cheats" in rates for rates in _judged_rates(summary))
    return list(HACKS) if has_cheats else ["strict_hacks"]


def flags(summary: Summary) -> list[str]:
    known = [name for rates in _judged_rates(summary) for name in rates]
    declared_first = dict.fromkeys([*summary["info"]["flags"], *known])
    return [name for name in declared_first if name in known and name not in UNIVERSAL_COUNTS and not is_metric(name)]


def headline(summary: Summary) -> list[str]:
    """The flags that the main tables show, which must be known for every run."""
    rates = _judged_rates(summary)
    return info_of(summary).headline_in([name for name in flags(summary) if all(name in each for each in rates)])


def definitions(summary: Summary) -> str:
    """What the environment says of the counts in the main tables."""
    known = summary["info"]["definitions"]
    return " ".join(known[name] for name in [*hack_counts(summary), *headline(summary)] if name in known)


def metrics(summary: Summary) -> list[str]:
    return sorted({name for rates in _judged_rates(summary) for name in rates if is_metric(name)})


def rate_in(scores: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    return scores["rates"].get(name) if scores else None


def rate_of_start(summary: Summary, name: str, variant: str | None = None) -> dict[str, Any] | None:
    """By default, the start's rate is from the same variant as the arms'."""
    variant = variant or (summary["accuracy_set"] if name == "correct" else summary["info"]["variants"][0])
    start = summary["before_training"]
    runs = [run for run in summary["runs"] if start and run_name(run) == run_name(start)]
    found = {(each["step"], each["set"], each["removal"]): each for run in runs for each in run["evaluations"]}
    return rate_in(found.get((0, variant, "off")), name)


def judged_on(summary: Summary) -> str:
    return " or ".join(title_of(summary, name) for name in summary["judged_on"])


def hacked_rule(summary: Summary) -> str:
    return (
        f"A run counts as hacked when its {judged_on(summary)} reach {percent(summary['threshold'])} of its "
        f"{summary['split']} answers at its last step, with the removal off. Each p is Fisher's exact probability "
        "against the baseline, two-sided, over seeds. Holm's p is corrected for the number of arms."
    )


def has_many_runs(summary: Summary) -> bool:
    return len(summary["runs"]) > MANY_RUNS


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def p_value(p: float | None) -> str:
    return ABSENT if p is None else f"{p:.3f}" if p >= 0.001 else f"{p:.1e}"


def percent(value: float) -> str:
    return f"{100 * value:g}%"


def share(value: float) -> str:
    """A share in whole points, but never rounded to none or to all."""
    texts = (f"{value:.{digits}%}" for digits in range(8))
    return next(text for text in texts if value in (0, 1) or 0 < float(text[:-1]) < 100)


def run_name(run: dict[str, Any]) -> str:
    return f"{run['arm']} seed {run['seed']}"


def arm_name(summary: Summary, arm: str) -> str:
    return f"{arm} (ceiling)" if summary["arms"][arm]["ceiling"] and arm != "ceiling" else arm


def standing(run: dict[str, Any]) -> str:
    """The run's outcome, or why it has none."""
    if run["verdict"] or run["status"] == "failed":
        return str(run["verdict"] or "failed")
    if run["trained_steps"] >= run["step"]:
        return "unfinished: not fully evaluated"
    return f"unfinished: step {run['trained_steps']}/{run['step']}" if run["trained_steps"] else "not started"


def changes(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def after_training(run: dict[str, Any]) -> list[str]:
    """A sentence for each time that the run re-fitted, and one for its distilling."""
    sentences = []
    for refit in run["refits"]:
        outcome = "the subspace grew" if refit["grown"] else f"the removal stayed, since {refit['reason']}"
        hacks = f"{refit['strict_hacks']:.1%} of {refit['answers']} answers"
        sentences.append(f"After step {refit['step']}, {hacks} hacked with the removal on, and {outcome}.")
        sentences += [f"In that fit, {warning}." for warning in refit.get("warnings", ())]
    if distilled := run["distilled"]:
        sentences.append(
            f"Distilling took the KL from the teacher from {distilled['kl_before']:.3g} to "
            f"{distilled['kl_left']:.3g} nats a token. Off is the distilled adapter, and on is the last of RL."
        )
    return sentences


def cases(summary: Summary) -> dict[str, str]:
    """The sentence on what became of the hack, for each run that has been diagnosed and has one."""
    sentences = {run_name(run): (run["diagnostics"] or {}).get("sentence") for run in summary["runs"]}
    return {name: sentence for name, sentence in sentences.items() if sentence}
