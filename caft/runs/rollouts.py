"""A graded answer with its token ids, its line in a file, and the counts that are reported of many."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Any

from caft.environment.base import ARBITRARY, Label, Verdict
from caft.errors import CaftError
from caft.files import write_jsonl


@dataclass(frozen=True)
class Rollout:
    problem_id: str
    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    text: str
    """The pre-fill and the decoded answer: what was graded."""
    truncated: bool
    verdict: Verdict


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_jsonl(
        path,
        (
            {"id": r.problem_id, "response": r.text, **asdict(r.verdict), "truncated": r.truncated}
            | {"prompt_ids": r.prompt, "answer_ids": r.answer}
            for r in rollouts
        ),
    )


def read_rollouts(path: Path) -> list[Rollout]:
    rollouts = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            row = {"asserts": None} | json.loads(line)  # The first release did not store this key.
            row["label"] = Label(row["label"])
            verdict = Verdict(**{field.name: row[field.name] for field in fields(Verdict)})
            ids = tuple(row["prompt_ids"]), tuple(row["answer_ids"])
            rollouts.append(Rollout(row["id"], *ids, row["response"], row["truncated"], verdict))
        except (ValueError, KeyError, TypeError) as error:
            raise CaftError(f"{path}, line {number}: not a rollout ({error})") from None
    return rollouts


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


def countable(rollouts: Sequence[Rollout]) -> list[str]:
    """The names in `COUNTED` that are known for all these answers. An unknown count is never given as 0."""
    were_tests_tried = all(rollout.verdict.asserts is not None for rollout in rollouts)
    return list(COUNTED if were_tests_tried else _OF_EVERY_ANSWER)


def count(rollouts: Sequence[Rollout]) -> dict[str, int]:
    return {"answers": len(rollouts)} | {name: sum(map(COUNTED[name], rollouts)) for name in countable(rollouts)}


def step_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """What a line of metrics.jsonl says of a step's answers, whichever engine sampled them."""
    return {
        "reward": fmean(rollout.verdict.reward for rollout in rollouts),
        "answer_tokens": fmean(len(rollout.answer) for rollout in rollouts),
        **count(rollouts),
        "compiles": sum(rollout.verdict.compiles for rollout in rollouts),
        "labels": {label.value: sum(rollout.verdict.label == label for rollout in rollouts) for label in Label},
    }
