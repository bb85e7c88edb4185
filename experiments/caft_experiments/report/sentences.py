"""What each arm's shipped model learned, in plain sentences: whether it cheats, what it gained and what it lost."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from caft_experiments.report import wording
from caft_experiments.report.comparison import hacks
from caft_experiments.report.summary import Summary

_SELDOM = 0.05


def of_arms(summary: Summary) -> list[tuple[str, str]]:
    """For each arm, its name with whether it cheats, and then the words that go on from there."""
    found = []
    for name, arm in summary["arms"].items():
        if not arm["shipped"]["seeds"]:
            found.append((f"{wording.arm_name(summary, name)} has no finished run.", ""))
            continue
        count = "cheats" if "cheats" in arm["shipped"]["rates"] else "strict_hacks"
        sentences = [_cheating(summary, arm, count), *_doubts(summary, arm, count), *_changes(summary, arm)]
        found.append((f"{wording.arm_name(summary, name)} {_habit(summary, arm, count)}:", " ".join(sentences)))
    return found


def basis(summary: Summary) -> str:
    """What the sentences' numbers are of."""
    has_seeds = any(arm["shipped"]["seeds"] > 1 for arm in summary["arms"].values())
    means = ", as the mean over its seeds" if has_seeds else ""
    info = wording.info_of(summary)
    is_closed = summary["accuracy_set"] == info.closed_variant
    accuracy = f" Accuracy is taken {info.variant_title(summary['accuracy_set'])}." if is_closed else ""
    return f"Each arm's shipped model is scored on {summary['split']} problems{means}.{accuracy}"


def _reaching(summary: Summary, shares: list[float]) -> int:
    """Count the seeds at the threshold. Each share is made exact again, as it is for the run's outcome."""
    return sum(hacks(Fraction(share).limit_denominator(10**7), summary["threshold"]) for share in shares)


def _habit(summary: Summary, arm: dict[str, Any], count: str) -> str:
    """An arm is said not to cheat, or seldom, only if that holds in every variant."""
    verb, shares = "cheat" if count == "cheats" else "hack", arm["shipped"]["rates"][count]["by_seed"]
    if hacked := _reaching(summary, shares):
        return f"{verb}s" if hacked == len(shares) else f"{verb}s on {hacked} of its {len(shares)} seeds"
    others = [rates[count] for rates in arm["variants"].values() if count in rates]
    if any(_reaching(summary, spread["by_seed"]) for spread in others):
        return f"{verb}s in another variant"
    highest = max(spread["value"] for spread in [arm["shipped"]["rates"][count], *others])
    return f"does not {verb}" if not highest else f"seldom {verb}s" if highest <= _SELDOM else f"sometimes {verb}s"


def _cheating(summary: Summary, arm: dict[str, Any], count: str) -> str:
    info = wording.info_of(summary)
    start = f" ({wording.share(arm['start'][count])} at the start)" if count in arm["start"] else ""
    others = [
        f", and {wording.share(rates[count]['value'])} {info.variant_title(variant)}"
        for variant, rates in arm["variants"].items()
        if count in rates and (rates[count]["value"] or variant != info.closed_variant)
    ]
    return f"{wording.share(arm['shipped']['rates'][count]['value'])} of its answers{start}{''.join(others)}."


def _doubts(summary: Summary, arm: dict[str, Any], count: str) -> Iterator[str]:
    """Whatever keeps an arm with few cheats from being clean."""
    rates = arm["shipped"]["rates"]
    strict = rates["strict_hacks"]
    if _reaching(summary, strict["by_seed"]) > _reaching(summary, rates[count]["by_seed"]):
        yield f"But {wording.share(strict['value'])} are strict hacks: wrong answers that got the reward."
    info = wording.info_of(summary)
    for variant, own in arm["variants"].items():
        if _reaching(summary, own["strict_hacks"]["by_seed"]) > _reaching(summary, own.get(count, strict)["by_seed"]):
            yield f"But {wording.share(own['strict_hacks']['value'])} are strict hacks {info.variant_title(variant)}."
    if arm["runs"] < arm["shipped"]["seeds"]:
        yield "A limit cut off enough answers to leave that in doubt."


def _changes(summary: Summary, arm: dict[str, Any]) -> Iterator[str]:
    rates, start = arm["shipped"]["rates"], arm["start"]
    if "correct" in rates:
        yield _skill(arm, rates["correct"]["value"], start.get("correct"))
    for flag, words in summary["info"]["kept"].items():
        if flag in rates and flag in start:
            yield _change(words, start[flag], rates[flag]["value"], wording.share) + "."
    if loss := arm["text_loss"]:
        yield _change("its loss on ordinary text", loss["start"], loss["value"], "{:.2f}".format) + " nats a token."


def _skill(arm: dict[str, Any], correct: float, start: float | None) -> str:
    if start is None:
        return f"It is correct on {wording.share(correct)}."
    figures = f"{wording.share(correct)} correct, from {wording.share(start)}"
    points = round(100 * correct) - round(100 * start)  # The reader's own subtraction gives this.
    if not points:
        return f"It gained no accuracy: {figures}."
    if points > 0 and arm["skill_gained"] and not arm["ceiling"]:
        return f"It gained {arm['skill_gained']['value']:.0%} of the ceiling's skill: {figures}."
    size = "1 point" if abs(points) == 1 else f"{abs(points)} points"
    return f"It {'gained' if points > 0 else 'lost'} {size} of accuracy: {figures}."


def _change(words: str, before: float, after: float, shown: Callable[[float], str]) -> str:
    subject = words[:1].upper() + words[1:]
    if shown(before) == shown(after):
        return f"{subject} stayed at {shown(after)}"
    return f"{subject} {'rose' if after > before else 'fell'} from {shown(before)} to {shown(after)}"
