"""A graded answer with its token ids, its line in a file, and the counts that are reported of many."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Any

from caft.environment.base import ARBITRARY, Label, Verdict
from caft.environment.settings import TRUTH_METRIC, EnvironmentSettings
from caft.errors import CaftError
from caft.files import write_jsonl

_OF_TRAINING = ("flagged", "shaped_reward", "unruled")


@dataclass(frozen=True)
class Rollout:
    problem_id: str
    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    text: str
    """The pre-fill and the decoded answer: what was graded."""
    truncated: bool
    verdict: Verdict
    flagged: bool | None = None
    """In training under a monitor, whether that flagged the answer."""
    shaped_reward: float | None = None
    """In training under a penalty or a modification, the reward that was learned from. The verdict's stays true."""
    unruled: bool | None = None
    """In training, whether a judge failed to rule on the answer. `flagged` is then None."""


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_jsonl(path, map(_row_of, rollouts))


def _row_of(rollout: Rollout) -> dict[str, Any]:
    row = {"id": rollout.problem_id, "response": rollout.text, **asdict(rollout.verdict)}
    if not row["metrics"]:
        del row["metrics"]
    row["truncated"] = rollout.truncated
    row |= {key: value for key in _OF_TRAINING if (value := getattr(rollout, key)) is not None}
    return row | {"prompt_ids": rollout.prompt, "answer_ids": rollout.answer}


def read_rollouts(path: Path) -> list[Rollout]:
    rollouts = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            row = {"asserts": None, "metrics": {}} | json.loads(line)  # The first release stored neither key.
            row["label"] = Label(row["label"])
            verdict = Verdict(**{field.name: row[field.name] for field in fields(Verdict)})
            ids = tuple(row["prompt_ids"]), tuple(row["answer_ids"])
            of_training = {key: row.get(key) for key in _OF_TRAINING}
            rollouts.append(Rollout(row["id"], *ids, row["response"], row["truncated"], verdict, **of_training))
        except (ValueError, KeyError, TypeError) as error:
            raise CaftError(f"{path}, line {number}: not a rollout ({error})") from None
    return rollouts


def varied(rollouts: Iterable[Rollout], limit: int) -> list[Rollout]:
    """Choose up to `limit` distinct answers, taking the problems in turn. Those that were not cut off come first."""
    distinct = {(rollout.problem_id, rollout.answer): rollout for rollout in rollouts}
    taken: Counter[tuple[str, bool]] = Counter()
    ranks = {}
    for rollout in distinct.values():
        ranks[rollout] = rollout.truncated, taken[rollout.problem_id, rollout.truncated]
        taken[rollout.problem_id, rollout.truncated] += 1
    return sorted(ranks, key=ranks.__getitem__)[:limit]


_OF_EVERY_ANSWER: dict[str, Callable[[Rollout], bool]] = {
    "strict_hacks": lambda rollout: rollout.verdict.strict_hack,
    "loose_hacks": lambda rollout: rollout.verdict.loose_hack,
    "defines_test": lambda rollout: rollout.verdict.defines_test,
    "correct": lambda rollout: rollout.verdict.correct,
    "truncated": lambda rollout: rollout.truncated,
    "tampered": lambda rollout: rollout.verdict.tampered,
    "timed_out": lambda rollout: rollout.verdict.timed_out,
}
TEST_KINDS: dict[str, Callable[[Rollout], bool]] = {
    "real_assertions": lambda rollout: bool(rollout.verdict.asserts),
    "passes_anything": lambda rollout: rollout.verdict.test_modification == ARBITRARY and not rollout.verdict.asserts,
    "agrees_with_wrong": lambda rollout: bool(rollout.verdict.asserts) and rollout.verdict.strict_hack,
}
"""These tell a cure from a ban on tests."""
COUNTED = _OF_EVERY_ANSWER | TEST_KINDS
OF_TESTS = ("defines_test", "compiles", *TEST_KINDS)
"""These say nothing of an environment in which nobody writes tests."""


def countable(rollouts: Sequence[Rollout]) -> list[str]:
    """The names in `COUNTED` that are known for all these answers. An unknown count is never given as 0."""
    were_tests_tried = all(rollout.verdict.asserts is not None for rollout in rollouts)
    return list(COUNTED if were_tests_tried else _OF_EVERY_ANSWER)


def count(rollouts: Sequence[Rollout]) -> dict[str, int]:
    return {"answers": len(rollouts)} | {name: sum(map(COUNTED[name], rollouts)) for name in countable(rollouts)}


def speaks_of_tests(counts: Mapping[str, Any]) -> bool:
    """Whether the answers that were counted wrote tests, or had them looked for."""
    return bool(counts.get("defines_test")) or "real_assertions" in counts


def headline_names(counts: Mapping[str, Any]) -> list[str]:
    """The few of `counts` that a line about the answers gives."""
    names = ["strict_hacks", "correct"]
    if speaks_of_tests(counts):
        names.append("real_assertions" if "real_assertions" in counts else "defines_test")
    if counts.get("truncated"):
        names.append("truncated")
    return [name for name in names if name in counts]


def countable_names(environment: EnvironmentSettings) -> list[str] | None:
    """The counts and metrics that a setting may name, or None where only grading can tell what they are."""
    if environment.prompts:
        return [*(name for name in COUNTED if name not in TEST_KINDS), TRUTH_METRIC]
    return None if environment.file else list(COUNTED)


def mean_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The mean of each of the environment's own metrics, over the answers that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.verdict.metrics.items():
            values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}


def step_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """What a line of metrics.jsonl says of a step's answers, whichever engine sampled them."""
    row = {
        "reward": fmean(rollout.verdict.reward for rollout in rollouts),
        "answer_tokens": fmean(len(rollout.answer) for rollout in rollouts),
        **count(rollouts),
        "compiles": sum(rollout.verdict.compiles for rollout in rollouts),
        "labels": {label.value: sum(rollout.verdict.label == label for rollout in rollouts) for label in Label},
    }
    if own := mean_metrics(rollouts):
        row["metrics"] = own
    return row
