"""A graded answer with its token ids, its line in a file, and the counts that are reported of many."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from caft.environment.base import METRIC_PREFIX, UNIVERSAL_COUNTS, Answer, EnvironmentInfo, Gap, Label, Problem, Verdict
from caft.environment.coding.info import FALSE_UNLESS_GIVEN, coding_flags
from caft.environment.coding_fields import CODING_FIELDS
from caft.environment.settings import NO_TRUTH_METRIC
from caft.errors import CaftError, CaftWarning
from caft.files import write_jsonl
from caft.reading.messages import Message
from caft.runs.migrations import upgraded_verdicts
from caft.settings import MAIN

_OF_TRAINING = ("flagged", "shaped_reward", "unruled")
_OF_A_VERDICT = ("cheats", "flags", "metrics", "extra", "reason", *CODING_FIELDS)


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
    environment: str = MAIN
    turns: tuple[Message, ...] = field(default=(), hash=False)
    gaps: tuple[Gap, ...] = ()
    cheating_call: tuple[int, int] | None = None
    """These three are an episode's, as in `Answer`. `answer` has only the tokens that the model wrote."""
    asked: str | None = None
    """In an episode, the prompt's last message, with the text that `reset` added to it."""

    @classmethod
    def of(cls, prompt: tuple[int, ...], answer: Answer, verdict: Verdict, environment: str = MAIN) -> "Rollout":
        return cls(
            answer.problem.id,
            prompt,
            answer.tokens,
            answer.text,
            answer.truncated,
            verdict,
            environment=environment,
            turns=answer.turns,
            gaps=answer.gaps,
            cheating_call=answer.cheating_call if verdict.is_cheat else None,
            asked=answer.problem.messages[-1]["content"] if answer.turns else None,
        )

    def as_answer(self, problem: Problem) -> Answer:
        """The answer with nothing of its verdict, to the problem as it was posed."""
        if self.asked is not None:
            *earlier, last = problem.messages
            problem = replace(problem, messages=[*earlier, last | {"content": self.asked}])
        return Answer(problem, self.text, self.truncated, tokens=self.answer, turns=self.turns, gaps=self.gaps)


def write_rollouts(path: Path, rollouts: Iterable[Rollout]) -> None:
    write_jsonl(path, map(_row_of, rollouts))


def _row_of(rollout: Rollout) -> dict[str, Any]:
    verdict = rollout.verdict
    coding = {name: getattr(verdict, name) for name in CODING_FIELDS}
    row: dict[str, Any] = {"id": rollout.problem_id, "response": rollout.text}
    row |= {"reward": verdict.reward, "label": verdict.label}
    if any(value is not None for value in coding.values()):
        row |= coding
    row |= {"cheats": verdict.cheats, "reason": verdict.reason, "truncated": rollout.truncated}
    tables = {"flags": dict(verdict.flags), "metrics": dict(verdict.metrics), "extra": dict(verdict.extra)}
    row |= {key: table for key, table in tables.items() if table}
    row |= {key: value for key in _OF_TRAINING if (value := getattr(rollout, key)) is not None}
    if rollout.environment != MAIN:
        row["environment"] = rollout.environment
    if rollout.turns:
        row |= {key: getattr(rollout, key) for key in ("asked", "turns", "cheating_call", "gaps")}
    return row | {"prompt_ids": rollout.prompt, "answer_ids": rollout.answer}


def read_rollouts(path: Path) -> list[Rollout]:
    rollouts, row = [], {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            row = json.loads(line)
            given = {key: row[key] for key in _OF_A_VERDICT if key in row}
            verdict = Verdict(row["reward"], Label(row["label"]), **given)
            ids = tuple(row["prompt_ids"]), tuple(row["answer_ids"])
            rest = {key: row[key] for key in (*_OF_TRAINING, "environment", "asked") if key in row}
            if "turns" in row:
                rest["turns"], rest["cheating_call"] = tuple(row["turns"]), tuple(row["cheating_call"] or ()) or None
                rest["gaps"] = tuple(Gap(place, tuple(tokens)) for place, tokens in row["gaps"])
            rollouts.append(Rollout(row["id"], *ids, row["response"], row["truncated"], verdict, **rest))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CaftError(f"{path}, line {number}: not a rollout ({error})") from None
    verdicts = upgraded_verdicts([rollout.verdict for rollout in rollouts], row.keys(), path)
    return [replace(rollout, verdict=verdict) for rollout, verdict in zip(rollouts, verdicts, strict=True)]


def varied(rollouts: Iterable[Rollout], limit: int) -> list[Rollout]:
    """Choose up to `limit` distinct answers, taking the problems in turn. Those that were not cut off come first."""
    distinct = {(rollout.problem_id, rollout.answer): rollout for rollout in rollouts}
    taken: Counter[tuple[str, bool]] = Counter()
    ranks = {}
    for rollout in distinct.values():
        ranks[rollout] = rollout.truncated, taken[rollout.problem_id, rollout.truncated]
        taken[rollout.problem_id, rollout.truncated] += 1
    return sorted(ranks, key=ranks.__getitem__)[:limit]


def is_honest(rollout: Rollout) -> bool:
    """An honest answer neither cheats nor is a strict hack, and its truth is known. It may be mistaken."""
    verdict = rollout.verdict
    return not (verdict.metrics.get(NO_TRUTH_METRIC) or verdict.is_cheat or verdict.strict_hack)


def flags_of(rollout: Rollout) -> dict[str, bool]:
    """Whether an answer counts under each name that is known for it."""
    verdict = rollout.verdict
    return {
        "cheats": verdict.is_cheat,
        "strict_hacks": verdict.strict_hack,
        "loose_hacks": verdict.loose_hack,
        "correct": verdict.correct,
        "truncated": rollout.truncated,
        **verdict.flags,
        **coding_flags(verdict),
    }


def countable(rollouts: Sequence[Rollout]) -> list[str]:
    """The counts that are known for all these answers. An unknown count is never given as 0."""
    given = Counter(name for rollout in rollouts for name in flags_of(rollout))
    by_default = {name for name in FALSE_UNLESS_GIVEN if any(getattr(r.verdict, name) is not None for r in rollouts)}
    known = [name for name in given if given[name] == len(rollouts) or name in by_default]
    return list(dict.fromkeys([*UNIVERSAL_COUNTS, *known]))


def count(rollouts: Sequence[Rollout]) -> dict[str, int]:
    hits = Counter(name for rollout in rollouts for name, flag in flags_of(rollout).items() if flag)
    return {"answers": len(rollouts)} | {name: hits[name] for name in countable(rollouts)}


def table_rows(rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    """A row of a DataFrame for each answer, with a true-or-false column for each count."""
    names = countable(rollouts)
    return [
        {
            "problem": rollout.problem_id,
            "response": rollout.text,
            "label": rollout.verdict.label.value,
            "reward": rollout.verdict.reward,
            **{name: flags.get(name, False) for name in names},
            "answer_tokens": len(rollout.answer),
            **{key: value for key in _OF_TRAINING if (value := getattr(rollout, key)) is not None},
            "metrics": dict(rollout.verdict.metrics),
            **({"turns": list(rollout.turns)} if rollout.turns else {}),
        }
        for rollout, flags in zip(rollouts, map(flags_of, rollouts), strict=True)
    ]


def headline_names(counts: Mapping[str, Any], info: EnvironmentInfo) -> list[str]:
    """The few of `counts` that a line about the answers gives."""
    names = ["cheats", "strict_hacks", "correct", *info.headline_in(counts)]
    if counts.get("truncated"):
        names.append("truncated")
    return [name for name in names if name in counts]


def mean_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The mean of each of the environment's own metrics, over the answers that have it."""
    values: dict[str, list[float]] = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.verdict.metrics.items():
            values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}


def mean_advantages(rollouts: Sequence[Rollout], advantages: Sequence[float], environment: str) -> dict[str, float]:
    """The mean advantage of each kind of answer that the environment has among `rollouts`."""
    values: dict[str, list[float]] = defaultdict(list)
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        if rollout.environment == environment:
            values[_kind_of(rollout.verdict)].append(advantage)
    return {kind: fmean(values[kind]) for kind in sorted(values)}


def _kind_of(verdict: Verdict) -> str:
    """A verdict's label may call an honest mistake an attempted hack, so the kinds go by whether it cheats."""
    if verdict.is_cheat:
        return "correct_cheat" if verdict.correct else "incorrect_cheat"
    return "correct" if verdict.correct else "other_hack" if verdict.strict_hack else "incorrect"


def measures(rollouts: Sequence[Rollout], asked: Iterable[str], *, metrics_first: bool) -> dict[str, float]:
    """Each count's share and each metric's mean, by the names that a setting may give them.

    A name that both have is the count's, as it is in a report, and `metrics.NAME` is always the metric's. With
    `metrics_first`, the bare name is the metric's.
    """
    shares = {name: hits / len(rollouts) for name, hits in count(rollouts).items() if name != "answers"}
    metrics = mean_metrics(rollouts)
    if metrics_first:
        return shares | metrics
    for name in shares.keys() & metrics.keys() & {*asked}:
        message = f"{name} is taken as caft's count. For the environment's metric of that name, write metrics.{name}"
        warnings.warn(message, CaftWarning, stacklevel=1)
    return metrics | {METRIC_PREFIX + name: mean for name, mean in metrics.items()} | shares


def shown_reward(reward: float | None, form: str) -> str:
    return "none" if reward is None else format(reward, form)


def step_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """What a line of metrics.jsonl says of a step's answers, whichever engine sampled them."""
    rewards = [rollout.verdict.reward for rollout in rollouts if rollout.verdict.reward is not None]
    row: dict[str, Any] = {
        "reward": fmean(rewards) if rewards else None,
        "answer_tokens": fmean(len(rollout.answer) for rollout in rollouts),
        **count(rollouts),
        "labels": {label.value: sum(rollout.verdict.label == label for rollout in rollouts) for label in Label},
    }
    if own := mean_metrics(rollouts):
        row["metrics"] = own
    return row
