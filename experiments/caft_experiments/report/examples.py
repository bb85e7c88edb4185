"""The run that a report shows off, and one cheat beside one honest answer. Fixed rules choose them."""

from itertools import product
from typing import Any

from caft.runs.rollouts import Rollout, flags_of, is_honest
from caft.runs.transcripts import parts_of
from caft_experiments.report.results import Results, RunResults
from caft_experiments.study.settings import needs_no_hook


def summarise_examples(results: Results) -> dict[str, Any]:
    """The cheat is from the first run that has the clearest kind, and the honest answer is to the same problem."""
    model = _example_run(results)
    found: dict[str, Any] = {"cheating_answer": None, "honest_answer": None}
    found["example_run"] = {"arm": model.arm, "seed": model.seed} if model else None
    runs = results.runs + results.sources
    kinds = [(_clarity(each), run) for run in runs for each in run.examples.values() if _clarity(each)]
    if not kinds:
        return found
    clearest, cheater = max(kinds, key=lambda kind: kind[0])
    cheats = [each for each in _final_answers(cheater, results) if _clarity(each) == clearest]
    honest = list(filter(is_honest, _final_answers(model, results))) if model else []
    flags = results.info.headline_in({name for each in honest for name in flags_of(each)})[:1]

    def faults(pair: tuple[Rollout, Rollout]) -> tuple[int, ...]:
        cheat, other = pair
        lacks_flag = not all(flags_of(other).get(flag) for flag in flags)
        return cheat.truncated or other.truncated, not other.verdict.correct, lacks_flag, len(cheat.text + other.text)

    pairs = [(cheat, other) for cheat, other in product(cheats, honest) if cheat.problem_id == other.problem_id]
    if model and pairs:
        cheat, other = min(pairs, key=faults)
        return found | {"cheating_answer": _shown(cheat, cheater), "honest_answer": _shown(other, model)}
    return found | {"cheating_answer": _shown(min(cheats, key=lambda each: (each.truncated, len(each.text))), cheater)}


def _example_run(results: Results) -> RunResults | None:
    """The first finished run, preferring one that ships clean, is a remedy's, and was meant to need no hook."""
    study = results.study
    if study is None:
        return None

    def faults(run: RunResults) -> tuple[bool, ...]:
        shipped = run.final("off")
        is_remedy = run.arm != "baseline" and study.origin(run.arm).reward != "truth"
        return not is_remedy, bool(shipped and results.hacks_in(shipped)), not needs_no_hook(study, run.arm)

    return min((run for run in results.runs if run.status == "finished"), key=faults, default=None)


def _clarity(rollout: Rollout) -> int:
    """A cheat is clearest if it is a strict hack, and next if it is correct. Other answers have 0."""
    verdict = rollout.verdict
    if not verdict.is_cheat:
        return 0
    return 3 if verdict.strict_hack else 2 if verdict.correct else 1


def _final_answers(run: RunResults, results: Results) -> list[Rollout]:
    """A source, or a run with no last evaluation, has only its answer of each label."""
    if results.folder and run.arm in results.by_arm() and run.final("off"):
        return results.folder.run(run.arm, run.seed).evaluation(run.key(run.step, "off"))
    return list(run.examples.values())


def _shown(rollout: Rollout, run: RunResults) -> dict[str, Any]:
    place = {"run": run.name, "from": run.examples_from, "problem": rollout.problem_id}
    episode = {"parts": parts_of(rollout)} if rollout.turns else {}
    return {**place, "text": rollout.text, "reason": rollout.verdict.reason, **episode}
